"""Work that torch does in each new process, and that can be spared without changing a result."""

from __future__ import annotations

import sys
from typing import Any

from ...core import patching
from ...core.patching import Call, replace, wrap
from ...core.process import process
from ...loaders import watch


def _caller_of_registration(stacklevel: int) -> str:
    """Torch asks `inspect` for this, which first resolves the path of every imported module."""
    frame = sys._getframe(stacklevel)
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def _stack_once_begun(real: Call, /, *args: Any, **kwargs: Any) -> Any:
    return real(*args, **kwargs) if watch.has_begun() else []


def hurry_worker() -> None:
    """As torch seeds a worker, it reads the source of the whole stack, for errors of devices."""
    if process.trial is not None:
        patching.install(wrap("traceback", "format_stack", _stack_once_begun))


PATCHES = [replace("torch._library.utils", "get_source", lambda real: _caller_of_registration)]
