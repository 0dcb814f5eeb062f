"""Work out how often the real job comes to a line that saves a checkpoint."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from typing import NamedTuple

from ...evidence.full_size import CounterAtSave, Saving
from ...evidence.rehearsal import Periodic
from ..core import events, frames
from ..core.process import process
from ..introspect import source
from ..training.counters import counters
from . import counting, jumps, loops
from .watching import OWN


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


def _tests_around() -> list[Periodic]:
    """Those such as `step % 500 == 0` that guard the running line."""
    guards = {
        (frame.file, line)
        for frame in frames.stack()
        if frame.user
        for line in source.conditions_of(frame.file, frame.line)
    }
    return [t for t in jumps.known_tests() if t.every and (t.place.file, t.place.line) in guards]


def _whole(times: float) -> int | None:
    return None if times == math.inf else max(1, int(times))


def _note(path: str) -> None:
    if _schedules:
        saves, kept = _schedules[-1]
        process.emit(Saving(path, saves, counters.work, is_by_trainer=True, kept=kept))
        return
    tests, times = _tests_around(), 1.0
    found: dict[str, CounterAtSave] = {}
    tested = {test.loop if test.driver == OWN else test.driver for test in tests}
    for loop in (loop for loop in loops.active if loop.has_worked):
        site = loop.site.id
        times *= loop.real_turns / max((t.every for t in tests if t.loop == site), default=1)
        if loop.first is not None:
            found[site] = CounterAtSave(loop.first + loop.position, _whole(times), site in tested)
    for site, kept_by_hand in counting.hand_kept.items():
        found[site] = CounterAtSave(kept_by_hand.value, _whole(times), site in tested)
    process.emit(Saving(path, _whole(times), counters.work, counters=found))


def install() -> None:
    events.checkpoint_written.add(_note)
