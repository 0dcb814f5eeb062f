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
import threading
from collections.abc import Iterator
from typing import Any

from ..core import import_hooks, patching
from ..core.patching import Call, replace, wrap
from ..core.process import process
from ..introspect import source
from . import adapters, script_imports
from .tracked_loader import TrackedLoader

_ENVIRONMENT_KEY = "ddpdoctor_environment"
_MARK = "ddpdoctor"
# The server, by the process and thread whose workers it is to make just now.
_serving: dict[tuple[int, int], Any] = {}


@contextlib.contextmanager
def default_start_method_kept() -> Iterator[None]:
    """Starting a process fixes the default method, and `set_start_method` would then refuse."""
    from multiprocessing.context import _default_context

    default: Any = _default_context
    chosen = default._actual_context
    try:
        yield
    finally:
        default._actual_context = chosen


@functools.cache
def _server_of(pid: int, framework: str) -> Any:
    from multiprocessing.forkserver import ForkServer

    server = ForkServer()
    server.set_forkserver_preload([_MARK, _write_orders(framework)])
    with default_start_method_kept():
        server.ensure_running()
    return server


def _write_orders(framework: str) -> str:
    """The names may be too many for a command line."""
    adapter = next(each for each in adapters.ADAPTERS if each.name == framework)
    names = [*script_imports.libraries(), framework, *adapter.workers_imports]
    path = process.folder.note(f"preload-{os.getpid()}-{framework}")
    with open(path, "w") as file:
        json.dump([sys.path, names], file, default=os.fspath)
    return path


def warm(tracked: TrackedLoader) -> None:
    """Have it import the libraries while other trials run."""
    with contextlib.suppress(Exception):  # a trial that needs it will say what is wrong
        _server_of(os.getpid(), adapters.of(tracked.loader).name)


@contextlib.contextmanager
def serving(tracked: TrackedLoader, is_wanted: bool) -> Iterator[None]:
    """Meanwhile, it makes the processes of the start methods spawn and forkserver."""
    if is_wanted:
        _serving[_here()] = _server_of(os.getpid(), adapters.of(tracked.loader).name)
    try:
        yield
    finally:
        _serving.pop(_here(), None)


def _here() -> tuple[int, int]:
    return os.getpid(), threading.get_ident()


def _is_asked() -> bool:
    return _here() in _serving


def _connect(real: Call, descriptors: list[int]) -> Any:
    return (_serving[_here()].connect_to_new_process if _is_asked() else real)(descriptors)


def _spawning(real: Call) -> Any:
    def start(child: Any) -> Any:
        from multiprocessing.context import ForkServerProcess

        return (ForkServerProcess._Popen if _is_asked() else real)(child)

    return staticmethod(start)


def _preparation_data(real: Call, name: str) -> dict[str, Any]:
    return {**real(name), _ENVIRONMENT_KEY: dict(os.environ)} if _is_asked() else real(name)


def _prepare(real: Call, data: dict[str, Any]) -> None:
    if _ENVIRONMENT_KEY in data:
        environment = data[_ENVIRONMENT_KEY]
        for name in os.environ.keys() - environment.keys():
            del os.environ[name]
        os.environ.update(environment.items() - os.environ.items())
    real(data)


def _follow_orders(path: str) -> None:
    with open(path) as file:
        sys.path[:], names = json.load(file)
    with import_hooks.without_collections():
        for name in names:
            with contextlib.suppress(Exception, SystemExit):  # a worker that needs it says why
                importlib.import_module(name)
    source.user_modules()  # so that its workers need look only at later ones


def _serve(real: Call, listener: int, alive: int, preload: list[str], **options: Any) -> None:
    if preload[:1] == [_MARK]:
        process.become_worker()
        _follow_orders(preload[1])
        preload = []
    real(listener, alive, preload, **options)


def install() -> None:
    script_imports.install()
    patching.install(
        wrap("multiprocessing.forkserver", "main", _serve),
        wrap("multiprocessing.forkserver", "connect_to_new_process", _connect),
        replace("multiprocessing.context", "SpawnProcess._Popen", _spawning),
        wrap("multiprocessing.spawn", "get_preparation_data", _preparation_data),
        wrap("multiprocessing.spawn", "prepare", _prepare),
    )
