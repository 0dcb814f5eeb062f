"""Copied alone into a folder on the job's PYTHONPATH; every interpreter imports it at start-up.

It loads the ddpdoctor package by its path, so that nothing else of our environment is exposed.
"""

import gc
import importlib.machinery
import importlib.util
import os
import sys
from typing import Any

# fmt: off
PACKAGE = ''
# fmt: on
_OLDEST_PYTHON = (3, 9)


def _load(spec: Any) -> None:
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)


def _start() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != here]
    # An older Python may be a system's tool. The guard stops it if it turns out to be the job.
    if "DDPDOCTOR_RUN" in os.environ and sys.version_info[:2] >= _OLDEST_PYTHON:
        # With PYTHONPATH=., a file of the user's could stand in for a standard module.
        users = [os.path.abspath(p) for p in os.environ.get("PYTHONPATH", "").split(os.pathsep)]
        whole_path = sys.path[:]
        sys.path.sort(key=lambda folder: os.path.abspath(folder) in users)
        gc.disable()  # the probe's modules leave no garbage to look for
        try:
            _load(importlib.util.spec_from_file_location("ddpdoctor", f"{PACKAGE}/__init__.py"))
            importlib.import_module("ddpdoctor.probe.boot").start()
        except BaseException as error:
            # Python would carry on, and run the job unwatched. This tells the guard to stop it.
            os.path.exists("/proc/ddpdoctor/unreached/" + ascii(error)[:1000])
            os._exit(70)
        gc.enable()
        sys.path[:] = whole_path
    users_own = importlib.machinery.PathFinder.find_spec("sitecustomize")
    if users_own is not None:
        _load(users_own)


if PACKAGE:
    _start()
