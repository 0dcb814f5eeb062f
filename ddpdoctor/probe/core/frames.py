"""Turn live stacks and exceptions into evidence."""

from __future__ import annotations

import inspect
import os
import re
import sys
import threading
import traceback
from types import FrameType
from typing import Any

from ...evidence.base import Failure, Frame, innermost_user_frame
from ...evidence.messages import abridged, without_colours
from ...protocol.stacks import OWN_FOLDER, is_library_file, make_frame, without_own_frames
from .process import process
from .registry import Registry

# Words near the start of a message that quotes the traceback of a loader's worker.
RELAYED_ERRORS: Registry[str] = Registry()
_MAX_MESSAGE = 4000
_MAX_FRAMES = 60
# The frame's, a variable's and an argument's.
_OWN_REFERENCES = 3
_START_FOLDER = os.getcwd()
_is_users: dict[str, bool] = {}


def is_user_file(path: str) -> bool:
    return not is_library_file(path, process.plan.user_package)


def frame_at(file: str, line: int | None, function: str) -> Frame:
    if not file.startswith("<"):
        file = os.path.normpath(os.path.join(_START_FOLDER, file))
    return make_frame(file, line or 0, function, process.plan.user_package)


def stack(innermost: FrameType | None = None) -> list[Frame]:
    return _convert(list(traceback.walk_stack(innermost or sys._getframe()))[::-1])


def caller(innermost: FrameType | None = None) -> Frame | None:
    """The innermost line of the user's own code on the stack."""
    return innermost_user_frame(stack(innermost))


def is_own(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(OWN_FOLDER)


def user_line(frame: FrameType | None) -> tuple[str, int, str]:
    """Like `caller`, but builds no stack, and so is quick enough to run for each new tensor."""
    while frame is not None:
        file = frame.f_code.co_filename
        if file not in _is_users:
            _is_users[file] = frame_at(file, 0, "").user
        if _is_users[file]:
            return file, frame.f_lineno, frame.f_code.co_name
        frame = frame.f_back
    return "", 0, ""


def running_user_frames(innermost: FrameType | None = None) -> list[FrameType]:
    """The live frames of the user's own code, innermost first."""
    running = (frame for frame, _ in traceback.walk_stack(innermost or sys._getframe()))
    return [frame for frame in running if is_user_file(frame.f_code.co_filename)]


def variables(frame: FrameType) -> dict[str, Any]:
    """Before Python 3.13 a function's frame keeps a copy, which would keep its tensors alive."""
    kept = frame.f_locals
    found = dict(kept)
    is_copy = type(kept) is dict and frame.f_code.co_flags & inspect.CO_OPTIMIZED
    if is_copy and sys.getrefcount(kept) <= _OWN_REFERENCES:  # or the job has it from `locals()`
        kept.clear()
    return found


def is_user_code_in_another_thread() -> bool:
    others = (top for ident, top in sys._current_frames().items() if ident != threading.get_ident())
    return any(map(running_user_frames, others))


def frames_of(error: BaseException) -> list[Frame]:
    frames = _convert(list(traceback.walk_tb(error.__traceback__)))
    if isinstance(error, SyntaxError) and error.filename:
        frames.append(frame_at(error.filename, error.lineno, "<module>"))
    return frames


def describe(error: BaseException) -> Failure:
    try:
        message = (error.msg if isinstance(error, SyntaxError) else str(error)) or ""
    except Exception:
        message = ""
    message = without_colours(message)
    failure = Failure(type(error).__name__, abridged(message, _MAX_MESSAGE), frames_of(error))
    if any(words in message[:100] for words in RELAYED_ERRORS):
        _unwrap(failure, message)
    failure.simulated = getattr(error, "simulated", False) is True
    failure.misplaced = getattr(error, "misplaced", None) if failure.simulated else None
    return failure


def _unwrap(failure: Failure, message: str) -> None:
    """A loader passes on its worker's exception as text, with the traceback in it."""
    found = list(re.finditer(r'^ +File "(.*)", line (\d+), in (.*)\n(?: {4}.*\n)*', message, re.M))
    if found:
        failure.frames += without_own_frames([frame_at(m[1], int(m[2]), m[3]) for m in found])
        name, _, text = message[found[-1].end() :].strip().partition(": ")
        failure.type, failure.message = name.rpartition(".")[2], abridged(text, _MAX_MESSAGE)


def definition_of(function: Any) -> Frame | None:
    """Where the user defined a function, or the one behind a partial or callable object."""
    while hasattr(type(function), "func") and hasattr(function, "keywords"):
        function = function.func
    if not inspect.isroutine(function):
        function = getattr(type(function), "__call__", None)  # noqa: B004
    code = getattr(function, "__code__", None)
    if code is None or not is_user_file(code.co_filename):
        return None
    return frame_at(code.co_filename, code.co_firstlineno, code.co_name)


def _convert(pairs: list[tuple[FrameType, int]]) -> list[Frame]:
    frames = [frame_at(f.f_code.co_filename, line, f.f_code.co_name) for f, line in pairs]
    return without_own_frames(frames)[-_MAX_FRAMES:]
