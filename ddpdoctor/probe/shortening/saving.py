"""Work out how often the real job comes to a line that saves a checkpoint."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from typing import NamedTuple

from ...evidence.full_size import Saving
from ..core import events, frames
from ..core.process import process
from ..introspect import source
from ..training.counters import counters
from . import jumps, loops


class Schedule(NamedTuple):
    """A trainer's, before it was shortened."""

    saves: int | None
    kept: int | None


_schedules: list[Schedule] = []


@contextlib.contextmanager
def on_schedule(schedule: Schedule) -> Iterator[None]:
    """While a trainer writes a checkpoint."""
    _schedules.append(schedule)
    try:
        yield
    finally:
        _schedules.pop()


def _times() -> float:
    """The turns of the loops around it, less those that a test such as `step % 500` leaves out."""
    guards = {
        (frame.file, line)
        for frame in frames.stack()
        if frame.user
        for line in source.conditions_of(frame.file, frame.line)
    }
    periods = [t.every for t in jumps.known_tests() if (t.place.file, t.place.line) in guards]
    return loops.passes_around() / max([1, *periods])


def _note(path: str) -> None:
    if _schedules:
        schedule = _schedules[-1]
        process.emit(
            Saving(path, schedule.saves, counters.steps, kept=schedule.kept, is_by_trainer=True)
        )
    else:
        times = _times()
        whole = None if times == math.inf else max(1, int(times))
        process.emit(Saving(path, whole, counters.steps, jumps.counts(loops.active)))


def install() -> None:
    events.checkpoint_written.add(_note)
