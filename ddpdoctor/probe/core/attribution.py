"""Decide whether a failure is the user's or ddpdoctor's own."""

from __future__ import annotations

import contextlib
import linecache
import opcode
import re
import traceback
from collections.abc import Callable, Iterable, Iterator
from types import TracebackType

from ...evidence.base import Attribution, Cause, Failure
from ...evidence.job import NotExamined
from ...protocol.stacks import OWN_FOLDER
from . import frames, patching
from .process import process
from .progress import progress
from .registry import Event

_MARK = "ddpdoctor_attribution"
# Each feature that changes the job recognises the errors that its change causes.
EXPLAINERS: Event[Callable[[BaseException], Attribution | None]] = Event()
# These name a change that may have caused an error. Only another run can tell.
SUSPICIONS: Event[Callable[[BaseException], Cause | None]] = Event()


def failure_of(error: BaseException) -> Failure:
    failure = frames.describe(error)
    for link in _chain(error):
        failure.attribution = getattr(link, _MARK, None) or EXPLAINERS.ask(link)
        if failure.attribution is not None:
            break
    if failure.attribution is None and _is_a_wrappers_own(error):
        failure.attribution = internal_error(error)
    return failure


def _is_a_wrappers_own(error: BaseException) -> bool:
    """Whether a patch of ours tripped before or after the call that it wraps, and not in it."""
    below: list[TracebackType] = []
    entry, original = error.__traceback__, None
    while entry is not None:
        below.append(entry)
        if (wrapped := patching.wrapped_by(entry.tb_frame)) is not None:
            below, original = [], wrapped
        entry = entry.tb_next
    if original is None or not below or not isinstance(error, Exception):
        return False
    return not any(_is_the_jobs(entry, original) for entry in below)


def _is_the_jobs(entry: TracebackType, original: object) -> bool:
    """Whether this is the job's code; or ours, as it makes the job's call or raises on purpose."""
    frame, code = entry.tb_frame, entry.tb_frame.f_code
    if not code.co_filename.startswith(OWN_FOLDER):
        return frames.is_user_file(code.co_filename)
    instruction = opcode.opname[code.co_code[entry.tb_lasti]]
    words = re.findall(r"\w+", linecache.getline(code.co_filename, entry.tb_lineno))
    has_original = any(frame.f_locals.get(word) is original for word in words)
    is_call = not instruction.startswith(("LOAD_", "STORE_", "BINARY_", "UNPACK_"))
    return instruction == "RAISE_VARARGS" or (has_original and is_call)


def suspects_of(error: BaseException) -> list[Cause]:
    found: list[Cause | None] = ["replay" if progress.replayed else None]
    return list(filter(None, [*found, *(suspect(error) for suspect in SUSPICIONS)]))


def internal_error(error: BaseException) -> Attribution:
    stack = traceback.extract_tb(error.__traceback__)
    last = next(
        (frame for frame in stack[::-1] if frame.filename.startswith(OWN_FOLDER)), stack[-1]
    )
    where = f"{last.filename.replace(OWN_FOLDER, '')}:{last.lineno}"
    text = (
        f"ddpdoctor failed at {where} ({frames.describe(error).short_headline}); please report this"
    )
    return Attribution("probe", "seen", text)


@contextlib.contextmanager
def our_own_work() -> Iterator[None]:
    """For bookkeeping that runs inside the job's calls, where a failure would look like its own."""
    try:
        yield
    except Exception as error:
        setattr(error, _MARK, internal_error(error))
        raise


@contextlib.contextmanager
def as_gap_if_failing(what: str) -> Iterator[None]:
    """For watching that the job can do without. It goes on, and the run is incomplete."""
    try:
        yield
    except Exception as error:
        if process.claim(f"failed-{what}"):
            process.emit(NotExamined(what, internal_error(error).text, blocking=True))


def claim_unless_from(error: Exception, relays: Iterable[Callable[..., object]]) -> None:
    """It is ours if our code raised it, apart from those functions, which do so for the job."""
    frame = [frame for frame, _ in traceback.walk_tb(error.__traceback__)][-1]
    if frames.is_own(frame) and frame.f_code not in [relay.__code__ for relay in relays]:
        setattr(error, _MARK, internal_error(error))


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    for _ in range(10):
        if error is None:
            return
        yield error
        error = error.__cause__ or error.__context__
