"""Pay for the libraries' import once: a fork server of our own does it for all that it forks.

Like a spawned worker, each of those imports the user's modules afresh, gets the dataset as a
pickle, and has the job's environment. The job's own fork server is left as Python makes it.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import json
import os
import sys
from collections.abc import Iterator
from typing import Any

from ..core import import_hooks, patching
from ..core.patching import Call, wrap
from ..core.process import process
from . import script_imports

_ENVIRONMENT_KEY = "ddpdoctor_environment"
_NOTE = "preload-"
# Holds the server while it is to make this process's workers.
_serving: list[Any] = []


@functools.cache
def _server_of(pid: int, framework: str) -> Any:
    from multiprocessing.forkserver import ForkServer

    # The names may be too many for a command line, so that only names the file they are in.
    note = f"{_NOTE}{pid}-{framework}"
    with open(process.folder.note(note), "w") as file:
        json.dump([sys.path, [*script_imports.libraries(), framework]], file, default=os.fspath)
    server = ForkServer()
    server.set_forkserver_preload([note])
    return server


def warm(framework: str) -> None:
    """Have it import the libraries while other trials run."""
    with contextlib.suppress(Exception):  # a trial that needs it will say what is wrong
        _server_of(os.getpid(), framework).ensure_running()


@contextlib.contextmanager
def serving(framework: str) -> Iterator[None]:
    """Meanwhile, the start method forkserver means this server."""
    _serving.append(_server_of(os.getpid(), framework))
    try:
        yield
    finally:
        _serving.clear()


def _is_asked() -> bool:
    return bool(_serving) and not process.is_worker and process.is_loading_in_this_thread()


def _connect(real: Call, descriptors: list[int]) -> Any:
    return (_serving[0].connect_to_new_process if _is_asked() else real)(descriptors)


def _preparation_data(real: Call, name: str) -> dict[str, Any]:
    return {**real(name), _ENVIRONMENT_KEY: dict(os.environ)} if _is_asked() else real(name)


def _prepare(real: Call, data: dict[str, Any]) -> None:
    if _ENVIRONMENT_KEY in data:
        os.environ.clear()
        os.environ.update(data[_ENVIRONMENT_KEY])
    real(data)


def _serve(real: Call, listener: int, alive: int, preload: list[str], **options: Any) -> None:
    if len(preload) == 1 and preload[0].startswith(_NOTE):
        sys.argv[:] = options.get("sys_argv") or sys.argv
        with open(process.folder.note(preload.pop())) as file:
            sys.path[:], names = json.load(file)
        process.become_worker()
        with import_hooks.without_collections():
            for name in names:
                with contextlib.suppress(Exception, SystemExit):  # a worker that needs it says why
                    importlib.import_module(name)
    real(listener, alive, preload, **options)


def install() -> None:
    script_imports.install()
    patching.install(
        wrap("multiprocessing.forkserver", "main", _serve),
        wrap("multiprocessing.forkserver", "connect_to_new_process", _connect),
        wrap("multiprocessing.spawn", "get_preparation_data", _preparation_data),
        wrap("multiprocessing.spawn", "prepare", _prepare),
    )
