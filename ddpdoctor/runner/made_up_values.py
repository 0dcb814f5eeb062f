"""Tell what a shape-only run's made-up values cause from what the job does with any values."""

from __future__ import annotations

from ..evidence.base import Attribution
from ..evidence.full_size import ShapeOnly
from ..evidence.rehearsal import Unused
from .attempt import Attempt
from .attribution import lacks_what_the_job_writes


def may_have_misled(attempt: Attempt) -> bool:
    if not attempt.of(ShapeOnly):
        return False
    if attempt.crash is not None:
        return attempt.crash.may_come_from("made-up-values")
    return attempt.end.how == "diverged" or any(unused.names for unused in attempt.of(Unused))


def attribute(attempt: Attempt, with_other_values: Attempt | None) -> None:
    """A crash stays the job's if it is the same with both, and is no test of the results."""
    crash = attempt.crash
    if crash is None or not crash.may_come_from("made-up-values"):
        return
    other = with_other_values and with_other_values.crash
    is_same = other and (other.failure.headline, other.failure.place) == (
        crash.failure.headline,
        crash.failure.place,
    )
    # A model that never gets better is never saved as the best.
    is_about_results = "needs-values" in crash.suspects or lacks_what_the_job_writes(crash, attempt)
    if is_about_results or not is_same:
        why = (
            f"it raised {crash.failure.short_headline} with made-up values, and may not with real "
            "ones; --no-shape-only computes those"
        )
        crash.failure.attribution = Attribution(
            "made-up-values", "rerun" if other and not is_same else "guessed", why
        )
