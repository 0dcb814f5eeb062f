"""Recognise failures that the guard brought about, however native code words them."""

from __future__ import annotations

import linecache
import os
import re
import traceback
from collections.abc import Iterator
from pathlib import PurePath
from types import FrameType

from ...evidence.base import Attribution, clipped
from ...protocol.stacks import OWN_FOLDER
from ..core import attribution, frames
from ..core.process import process
from ..core.registry import Registry
from . import files
from .layer import Denied, mode_of

# Files whose frames only dispatch a call to native code.
DISPATCHERS: Registry[str] = Registry()
_DENIAL = re.compile(r"permission denied|operation not permitted|errno = 13|os error 13", re.I)
_NOT_OPENED = re.compile(r"no such file|(error|fail\w*|not|n't|unable)( to| be)? open", re.I)
# These words are also used of many things that are not files.
_MISSING = re.compile(r"not found|not exist|(error|fail\w*|not|unable)( to)? (creat|writ)", re.I)
_WRITES = re.compile(r"save|write|dump|export", re.I)
_PATH_LIKE = re.compile(r"""[^\s\0'"`:,()<>\[\]=]+""")
_FILE_NAME = re.compile(r".*[^/\s]\.[a-zA-Z]\w{0,11}")
_PLAUSIBLE = re.compile(r"[^\n\0]{1,1000}")
# Native errors often name the source file that raised them, which is not the path we want.
_SOURCE = re.compile(r"\.(c|cc|cpp|cxx|h|hpp|rs)$")
_INNERMOST_FRAMES = 3
Step = tuple[FrameType, int]


def explain(error: BaseException) -> Attribution | None:
    if isinstance(error, Denied):
        text = str(error.strerror)
        if error.filename:
            text = f"{error.filename}: {text}. {_remedy(error.filename)}"
        return Attribution("guard", "seen", text)
    if getattr(error, "from_system", False):
        return None  # it went through the layer, and the system itself said no
    text = _guess_from_message(error)
    return Attribution("guard", "guessed", text) if text else None


def _guess_from_message(error: BaseException) -> str:
    """How the guard caused this error of native code; empty if it does not seem to have."""
    message = frames.describe(error).message
    words = [word.rstrip(".") for word in _PATH_LIKE.findall(message)]
    blocked = f"the guard blocked a write by native code ({clipped(message, 200)})."
    if process.plan.landlock and _DENIAL.search(message):
        path = getattr(error, "filename", None) or next((w for w in words if "/" in w), "")
        if not (path and mode_of(os.fsdecode(path)) and not os.access(path, os.R_OK)):
            return f"{blocked} {_remedy(path)}"
    is_about_a_file = _NOT_OPENED.search(message)
    if not is_about_a_file and not _MISSING.search(message):
        return ""
    steps = list(filter(_is_telling, traceback.walk_tb(error.__traceback__)))[-_INNERMOST_FRAMES:]
    if not steps or (_is_users(steps[-1]) and _line(steps[-1]).startswith("raise")):
        return ""
    # Native code often names no path; then it is one of those that it was called with.
    named = [word for word in words if _FILE_NAME.fullmatch(word) and not _SOURCE.search(word)]
    paths = named or [path for step in steps[::-1] if is_about_a_file for path in _paths_at(step)]
    for path in [*paths, *filter(None, words)]:
        if _is_only_in_layer(path):
            return (
                f"{path} was written to the guard's scratch layer, where native code "
                f"does not see it. {_remedy(path)}"
            )
    is_writing = any(_WRITES.search(step[0].f_code.co_name + _line(step)) for step in steps)
    for path in filter(_FILE_NAME.fullmatch, paths if is_writing or is_about_a_file else []):
        folder = os.path.dirname(path) or "."
        is_diverted = os.path.isdir(folder) and not files.layer().passes_through(
            files.resolved(path)
        )
        if is_diverted and ((is_writing and process.plan.landlock) or _is_only_in_layer(folder)):
            return f"{blocked} {_remedy(path)}"
    return ""


def _is_only_in_layer(path: str) -> bool:
    return not mode_of(path) and os.path.exists(path)


def _is_telling(step: Step) -> bool:
    """Our own frames, and those that dispatch an operator, only pass a call on."""
    file = step[0].f_code.co_filename
    return not file.startswith(OWN_FOLDER) and not file.endswith(tuple(DISPATCHERS))


def _is_users(step: Step) -> bool:
    return frames.is_user_file(step[0].f_code.co_filename)


def _line(step: Step) -> str:
    return linecache.getline(step[0].f_code.co_filename, step[1]).strip()


def _paths_at(step: Step) -> Iterator[str]:
    """Strings that may be paths: any in a library's frame, and in the user's those on this line."""
    variables = dict(step[0].f_locals)
    if _is_users(step):
        yield from re.findall(r"""["']([^"'\0]+)["']""", _line(step))
        variables = {name: variables.get(name) for name in re.findall(r"\w+", _line(step))}
    for value in variables.values():
        for item in value[:10] if type(value) in (list, tuple) else [value]:
            if isinstance(item, (str, PurePath)) and _PLAUSIBLE.fullmatch(str(item)):
                yield str(item)


def _remedy(path: str) -> str:
    folder = os.path.dirname(os.path.abspath(os.fsdecode(path))) if path else "DIR"
    return f"To let the job really write there, add --allow-write {folder}"


def install() -> None:
    attribution.EXPLAINERS.add(explain)
