"""Work that torch does in each new process, and that can be spared without changing a result."""

from __future__ import annotations

import sys
from types import FrameType
from typing import Any

from ...core import frames, patching
from ...core.patching import Call, wrap
from ...core.process import process
from ...introspect import source
from ...loaders import watch


def _module_of(real: Call, /, *args: Any, **kwargs: Any) -> Any:
    """Torch asks who registers each operator, and `inspect` resolves every module's path for that.

    The user's script may be loaded under two names, so there `inspect` has the say.
    """
    if args and isinstance(frame := args[0], FrameType):
        name, file = frame.f_globals.get("__name__", ""), frame.f_code.co_filename
        if source.file_of(name) == file and not frames.is_user_file(file):
            return sys.modules[name]
    return real(*args, **kwargs)


def _stack_once_begun(real: Call, /, *args: Any, **kwargs: Any) -> Any:
    return real(*args, **kwargs) if watch.has_begun() else []


def hurry_worker() -> None:
    """As torch seeds a worker, it reads the source of the whole stack, for errors of devices."""
    if process.trial is not None:
        patching.install(wrap("traceback", "format_stack", _stack_once_begun))


PATCHES = [wrap("inspect", "getmodule", _module_of)]
