"""Decide whether a failure is the user's or ddpdoctor's own."""

from __future__ import annotations

import contextlib
import traceback
from collections.abc import Callable, Iterator

from ..evidence.base import Failure
from ..evidence.stacks import OWN_FOLDER
from . import frames
from .guard import denials

_OURS = "ddpdoctor_reason"
# Other parts of the probe add their own reasons here.
explainers: list[Callable[[BaseException], str]] = []


def failure_of(error: BaseException) -> Failure:
    failure = frames.describe(error)
    for link in _chain(error):
        failure.ours = failure.ours or getattr(link, _OURS, "")
        for explain in (denials.explain, *explainers):
            failure.ours = failure.ours or explain(link)
    return failure


def internal_error(error: BaseException) -> str:
    last = traceback.extract_tb(error.__traceback__)[-1]
    where = f"{last.filename.replace(OWN_FOLDER, '')}:{last.lineno}"
    return f"ddpdoctor failed at {where} ({frames.describe(error).headline}); please report this"


@contextlib.contextmanager
def our_own_work() -> Iterator[None]:
    """For bookkeeping that runs inside the job's calls, where a failure would look like its own."""
    try:
        yield
    except Exception as error:
        setattr(error, _OURS, internal_error(error))
        raise


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    for _ in range(10):
        if error is None:
            return
        yield error
        error = error.__cause__ or error.__context__
