"""Patch a library at the moment the job imports it, without importing it ourselves."""

from __future__ import annotations

import contextlib
import functools
import gc
import importlib.util
import sys
from collections.abc import Callable, Iterator
from importlib.machinery import ModuleSpec
from typing import Any

Callback = Callable[[Any], None]
_FRAMEWORKS = ("torch", "paddle")
_callbacks: dict[str, list[Callback]] = {}


def when_imported(name: str, callback: Callback) -> None:
    if name in sys.modules:
        callback(sys.modules[name])
        return
    _callbacks.setdefault(name, []).append(callback)
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)


def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Replace `owner.name` by a function that calls `wrapper(original, *args, **kwargs)`.

    The signature is kept: Lightning rebuilds loaders from it.
    """
    original = getattr(owner, name, None)
    if original is None:
        return

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    if isinstance(owner, type(sys)) and not hasattr(original, "__code__"):
        # Pickle finds a function by these names; a native one's lead to the original.
        wrapped.__module__, wrapped.__qualname__ = owner.__name__, name
    setattr(owner, name, wrapped)


@contextlib.contextmanager
def _without_collections() -> Iterator[None]:
    """Importing a framework is most of a trial's time, and the collector finds nothing in it."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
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
        # A package that imports itself again, as cv2 does, must not be patched half made.
        callbacks = _callbacks.pop(name, [])
        try:
            with _without_collections() if name in _FRAMEWORKS else contextlib.nullcontext():
                self._real.exec_module(module)
        except BaseException:
            _callbacks[name] = callbacks
            raise
        for callback in callbacks:
            callback(sys.modules.get(name, module))


_FINDER = _Finder()
