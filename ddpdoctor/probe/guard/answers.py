"""Make up the answer to a refused request, and know the errors that such an answer causes."""

from __future__ import annotations

import contextlib
import errno
import json
import linecache
import re
import sys
import traceback
from dataclasses import dataclass
from types import FrameType, TracebackType
from typing import Any

from ...evidence.base import Attribution
from ...evidence.job import Refusal
from ...protocol.stacks import OWN_FOLDER
from ..core import frames, patching
from ..core.patching import Call, wrap
from ..core.process import process
from .request_policy import UPLOADS, Request

_HEADER = "x-ddpdoctor-refused"
_BLAME = "ddpdoctor_refused"
# An empty object, spaced as no server would, so that it is recognised when it is parsed.
_EMPTY = "{ \t \t}"
_STANDARD_LIBRARY = traceback.__file__.rpartition("/")[0]
# The latest request that got an empty answer.
_unanswered: list[str] = []


class _EmptyAnswer(dict[str, Any]):
    """The parsed form of an empty answer, wherever the job takes it."""

    request = ""

    def __missing__(self, key: str) -> Any:
        error = KeyError(key)
        blame(error, _lacking(self.request))
        raise error

    def __reduce__(self) -> Any:
        return dict, (dict(self),)


@dataclass(frozen=True)
class _Mark:
    """Left on a frame in which a request was refused. Keeping the frame would keep its tensors.

    A frame's only free attribute is its trace function, so this is one that does nothing.
    """

    request: str
    line: int
    instruction: int

    def __call__(self, frame: FrameType, event: str, argument: Any) -> Any:
        return None


def record(request: Request) -> None:
    process.emit(Refusal("upload", str(request), frames.caller(), is_awaited=True))


def refuse(what: str) -> OSError:
    """The error to raise where no answer can be made up."""
    process.emit(Refusal("upload", what, frames.caller()))
    error = PermissionError(errno.EACCES, f"ddpdoctor's guard refused {what}")
    blame(error, f"the guard refused {what}")
    return error


def blame(error: BaseException, text: str) -> None:
    """For an error that the guard is seen to cause."""
    setattr(error, _BLAME, text)


def made_up(request: Request) -> tuple[dict[str, str], bytes]:
    """The headers and body of a success, so that the script goes on."""
    body = _known_body(request)
    if body is None:
        body = _EMPTY if request.method == "POST" else ""
        _follow_empty_answer(str(request))
    headers = {
        "Connection": "close",  # the server, which heard nothing, may soon hang up
        "Content-Type": "application/json",
        "Content-Length": str(len(body)),
        _HEADER: str(request),
    }
    return headers, body.encode()


def to(request: Request) -> bytes:
    headers, body = made_up(request)
    lines = ["HTTP/1.1 200 OK", *(f"{name}: {value}" for name, value in headers.items()), "", ""]
    return "\r\n".join(lines).encode("latin-1", "replace") + body


def _known_body(request: Request) -> str | None:
    for upload in UPLOADS:
        found = upload.match(request)
        if found and upload.answer:
            # Another service may have the same path, and send something else.
            with contextlib.suppress(LookupError, TypeError, ValueError):
                return json.dumps(upload.answer(found, request.body))
    return None


def _follow_empty_answer(request: str) -> None:
    if not _unanswered:  # only now, since some datasets parse JSON for every sample
        patching.install(wrap("json", "JSONDecoder.decode", _decode))
    _unanswered[:] = [request]
    for frame, line in traceback.walk_stack(sys._getframe()):
        if frame.f_trace is None or isinstance(frame.f_trace, _Mark):
            frame.f_trace = _Mark(request, line, frame.f_lasti)
        if _is_users(frame):
            break


def _decode(real: Call, decoder: Any, s: str, *args: Any, **kwargs: Any) -> Any:
    value = real(decoder, s, *args, **kwargs)
    if s == _EMPTY and type(value) is dict:
        value = _EmptyAnswer()
        value.request = _unanswered[0]
    return value


def explain(error: BaseException) -> Attribution | None:
    text = getattr(error, _BLAME, "")
    if not text and isinstance(error, Exception):
        steps = _from_the_users_call(error.__traceback__)
        request = _raised_where_refused(steps) or _raised_with_an_answer(steps)
        text = request and f"{_lacking(request)} ({frames.describe(error).short_headline})"
    return Attribution("guard", "seen", text) if text else None


def _lacking(request: str) -> str:
    return f"the guard refused `{request}`, and the job needs more than the answer that it made up"


def _from_the_users_call(step: TracebackType | None) -> list[TracebackType]:
    """The innermost of the user's frames, and the libraries' inside it."""
    steps: list[TracebackType] = []
    while step is not None:
        if _is_users(step.tb_frame):
            steps.clear()
        if not step.tb_frame.f_code.co_filename.startswith(OWN_FOLDER):
            steps.append(step)
        step = step.tb_next
    return steps


def _raised_where_refused(steps: list[TracebackType]) -> str:
    """By a call that made the request, or by a standard parser to which it passed the answer."""
    for step in reversed(steps):
        frame, mark = step.tb_frame, step.tb_frame.f_trace
        if isinstance(mark, _Mark):
            # An error that only passes through the call is judged by where it came from.
            is_later = step.tb_lasti > mark.instruction
            is_same_call = not _is_users(frame) or step.tb_lineno == mark.line
            return mark.request if is_later and is_same_call else ""
        file = frame.f_code.co_filename
        if not file.startswith(_STANDARD_LIBRARY) or "-packages/" in file:
            break
    return ""


def _raised_with_an_answer(steps: list[TracebackType]) -> str:
    """By library code that holds a made-up answer, or on a line of the user's that names one."""
    for step in steps:
        frame = step.tb_frame
        values = dict(frame.f_locals)
        if _is_users(frame):
            line = linecache.getline(frame.f_code.co_filename, step.tb_lineno)
            values = {name: values.get(name) for name in re.findall(r"\w+", line)}
        for value in values.values():
            request = _request_answered_by(value)
            if request:
                return request
    return ""


def _request_answered_by(value: Any) -> str:
    if type(value) is _EmptyAnswer:
        return value.request
    if "Response" in type(value).__name__:
        with contextlib.suppress(Exception):
            return str(value.headers.get(_HEADER, ""))
    return ""


def _is_users(frame: FrameType) -> bool:
    return frames.is_user_file(frame.f_code.co_filename)
