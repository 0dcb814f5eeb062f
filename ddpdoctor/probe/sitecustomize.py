"""Copied alone into a folder on the job's PYTHONPATH; every interpreter imports it at start-up.

It loads the ddpdoctor package by its path, so that nothing else of our environment is exposed.
"""

import importlib.machinery
import importlib.util
import os
import sys
from typing import Any

# fmt: off
PACKAGE = ''
# fmt: on


def _load(spec: Any) -> None:
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)


def _start() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != here]
    if "DDPDOCTOR_RUN" in os.environ:
        # With PYTHONPATH=., a file of the user's could stand in for a standard module.
        users = [os.path.abspath(p) for p in os.environ.get("PYTHONPATH", "").split(os.pathsep)]
        whole_path = sys.path[:]
        sys.path.sort(key=lambda folder: os.path.abspath(folder) in users)
        try:
            _load(importlib.util.spec_from_file_location("ddpdoctor", f"{PACKAGE}/__init__.py"))
            importlib.import_module("ddpdoctor.probe.boot").start()
        except BaseException as error:
            # Python would carry on, and run the job without its guard.
            sys.stderr.write(f"ddpdoctor's probe could not start: {error!r}\n")
            os._exit(70)
        sys.path[:] = whole_path
    users_own = importlib.machinery.PathFinder.find_spec("sitecustomize")
    if users_own is not None:
        _load(users_own)


if PACKAGE:
    _start()
