"""Decide whether a failure is the user's or ddpdoctor's own."""

from __future__ import annotations

import contextlib
import traceback
from collections.abc import Callable, Iterator

from ...evidence.base import Attribution, Cause, Failure
from ...protocol.stacks import OWN_FOLDER
from . import frames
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
    return failure


def suspects_of(error: BaseException) -> list[Cause]:
    found: list[Cause | None] = ["replay" if progress.replayed else None]
    return list(filter(None, [*found, *(suspect(error) for suspect in SUSPICIONS)]))


def internal_error(error: BaseException) -> Attribution:
    last = traceback.extract_tb(error.__traceback__)[-1]
    where = f"{last.filename.replace(OWN_FOLDER, '')}:{last.lineno}"
    text = f"ddpdoctor failed at {where} ({frames.describe(error).headline}); please report this"
    return Attribution("probe", "seen", text)


@contextlib.contextmanager
def our_own_work() -> Iterator[None]:
    """For bookkeeping that runs inside the job's calls, where a failure would look like its own."""
    try:
        yield
    except Exception as error:
        setattr(error, _MARK, internal_error(error))
        raise


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    for _ in range(10):
        if error is None:
            return
        yield error
        error = error.__cause__ or error.__context__
