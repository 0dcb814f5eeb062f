"""Act at the moment the job imports a module, without importing it ourselves."""

from __future__ import annotations

import atexit
import contextlib
import gc
import importlib.util
import os
import sys
from collections.abc import Callable, Iterator
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any

from . import frames
from .registry import Registry

Callback = Callable[[Any], None]
# Packages whose import takes seconds, and goes faster without the garbage collector.
LARGE_PACKAGES: Registry[str] = Registry()
_callbacks: dict[str, list[Callback]] = {}


def when_imported(name: str, callback: Callback) -> None:
    if name in sys.modules:
        callback(sys.modules[name])
        return
    _callbacks.setdefault(name, []).append(callback)
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)


def when_absent(name: str, callback: Callable[[], None]) -> None:
    """Once the job has imported an installed package, if that has no such module."""
    top, *parts = name.split(".")

    def look(package: Any) -> None:
        folders = list(getattr(package, "__dict__", {}).get("__path__", ()))
        is_installed = any(not frames.is_user_file(f"{folder}/__init__.py") for folder in folders)
        if is_installed and name not in sys.modules and not _is_on_disk(parts, folders):
            callback()

    if parts:
        when_imported(top, look)


def is_namesake(name: str) -> bool:
    """Whether the imported module of this name is the project's own, and not that library.

    A library's checkout is the user's too, but is a package that is installed or has a version.
    """
    names = getattr(sys.modules.get(name), "__dict__", {})
    file = names.get("__file__") or next(iter(names.get("__path__", ())), "")
    if not file or not frames.is_user_file(f"{file}/"):
        return False
    return "__path__" not in names or not (
        "__version__" in names
        or _is_on_disk(["version"], list(names["__path__"]))
        or _is_installed(name)
    )


def _is_installed(name: str) -> bool:
    from importlib import metadata

    return any(metadata.distributions(name=name))


def _is_on_disk(parts: list[str], folders: list[str]) -> bool:
    *packages, last = parts
    return PathFinder.find_spec(last, [os.path.join(f, *packages) for f in folders]) is not None


@contextlib.contextmanager
def without_collections() -> Iterator[None]:
    """Importing a framework is most of a trial's time, and the collector finds nothing in it."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        atexit.register(gc.unfreeze)  # or the script's globals stay, and its open files unwritten
        if was_enabled:
            gc.enable()


class _Finder:
    def __init__(self) -> None:
        self._searching: set[str] = set()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in _callbacks or name in self._searching:
            return None
        self._searching.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching.discard(name)
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, real: Any) -> None:
        self._real = real

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def exec_module(self, module: Any) -> None:
        name = module.__spec__.name
        module.__loader__ = module.__spec__.loader = self._real
        # A package that imports itself again while it loads must not be patched half made.
        callbacks = _callbacks.pop(name, [])
        try:
            with without_collections() if name in LARGE_PACKAGES else contextlib.nullcontext():
                self._real.exec_module(module)
        except BaseException:
            _callbacks[name] = callbacks
            raise
        for callback in callbacks:
            callback(sys.modules.get(name, module))


_FINDER = _Finder()
