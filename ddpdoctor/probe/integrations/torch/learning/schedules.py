"""Run the job's learning-rate schedulers ahead of it, in a fork."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

from .....evidence.base import Frame
from .....evidence.resuming import Schedule
from .....evidence.training import SchedulerRunsOut
from ....core import forked, frames
from ....core.process import process
from ....introspect import source
from ....shortening import loops, position
from .reading import rates_of

_STEPPED_THROUGH, _STEPS_AHEAD, _EVERY = 20_000, 1000, 10


@dataclass
class _Known:
    built_at: Frame | None
    # Each turn of these may build another.
    loops_around: int
    calls: int = 0
    count_at_save: int = 0
    # The turn of the job's loop at its previous call.
    turn: int | None = None
    is_settled: bool = False
    # The job gives it the epoch or a metric, so its own count says nothing.
    is_told: bool = False


class Schedules:
    def __init__(self) -> None:
        self._live: WeakValueDictionary[int, Any] = WeakValueDictionary()
        self._known: dict[int, _Known] = {}
        self.has_stepped = False

    def note_new(self, scheduler: Any) -> None:
        self._live[id(scheduler)] = scheduler
        self._known[id(scheduler)] = _Known(frames.caller(), len(loops.active))
        for part in getattr(scheduler, "_schedulers", ()):
            self._live.pop(id(part), None)

    def note_save(self) -> None:
        for key, scheduler in list(self._live.items()):
            self._known[key].count_at_save = _count_of(scheduler)

    def of(self, optimizer: Any) -> list[Schedule]:
        """An optimizer's wrapper has the same groups."""
        return [
            _described(each, self._known[key])
            for key, each in list(self._live.items())
            if each.optimizer.param_groups is optimizer.param_groups
        ]

    def after_step(self, scheduler: Any, is_told: bool) -> None:
        self.has_stepped, known = True, self._known.get(id(scheduler))
        if known is None or id(scheduler) not in self._live:
            return
        known.calls, known.is_told = known.calls + 1, known.is_told or is_told
        turns = None if known.is_settled or known.is_told else position.turns(known.loops_around)
        if turns is None or process.plan.side_run:
            return
        # Its second call shows how many turns lie between two.
        period, known.turn = turns.so_far - (known.turn or turns.so_far), turns.so_far
        if period and turns.in_real_job < math.inf:
            known.is_settled = True
            _report_end(scheduler, known, turns, period)


def _described(scheduler: Any, known: _Known) -> Schedule:
    found = Schedule(type(scheduler).__name__, _count_of(scheduler), known.count_at_save, [])
    if hasattr(scheduler, "num_bad_epochs"):
        found.goes_by = "metric"
    elif known.is_told:
        found.goes_by = "argument"
    elif _is_torchs(scheduler):
        found.ahead = forked.result_of(partial(_rates_ahead, scheduler)) or []
    return found


def _report_end(scheduler: Any, known: _Known, turns: position.Turns, period: int) -> None:
    place, left = frames.caller(), int(turns.in_real_job - turns.so_far) // period
    if (
        place is None
        or source.may_stop_running(place.file, place.line)
        or not _is_torchs(scheduler)
    ):
        return
    if not (failure := forked.result_of(partial(_first_failure, scheduler, left))):
        return
    step, error = failure
    process.emit(
        SchedulerRunsOut(
            type(scheduler).__name__,
            known.calls + step,
            known.calls + left,
            turns.is_certain,
            error,
            place,
            known.built_at,
        )
    )


def _count_of(scheduler: Any) -> int:
    parts = getattr(scheduler, "_schedulers", [scheduler])
    return int(getattr(scheduler, "last_epoch", getattr(parts[0], "last_epoch", 0)))


def _is_torchs(scheduler: Any) -> bool:
    """A `step` of the job's own may log, or talk to other ranks."""
    parts = getattr(scheduler, "_schedulers", ())
    return type(scheduler).step.__module__.startswith("torch.") and all(map(_is_torchs, parts))


def _step(scheduler: Any) -> str:
    """What it raises, if anything."""
    try:
        scheduler.step()
    except Exception as error:
        return frames.describe(error).short_headline
    return ""


def _rates_ahead(scheduler: Any) -> list[float]:
    rates: list[float] = []
    for step in range(_STEPS_AHEAD):
        if _step(scheduler):
            break
        rates += rates_of(scheduler.optimizer)[:1] * (step < _EVERY or step % _EVERY == 0)
    return rates


def _first_failure(scheduler: Any, steps: int) -> tuple[int, str] | None:
    """Of so many more steps. Beyond those that it has time for, it halves the range."""
    for step in range(1, min(steps, _STEPPED_THROUGH) + 1):
        if error := _step(scheduler):
            # If it fails at once, that may be for being in a fork; the job will show it.
            return (step, error) if step > 1 else None
    parts = (scheduler, *getattr(scheduler, "_schedulers", ())[-1:])
    counts = [_count_of(each) - _STEPPED_THROUGH for each in parts]

    def failure_at(step: int) -> str:
        for each, count in zip(parts, counts):
            each.last_epoch = count + step - 1
        return _step(scheduler)

    good, bad = _STEPPED_THROUGH, steps
    error = failure_at(bad) if bad > good else ""
    while error and bad - good > 1:
        middle = (good + bad) // 2
        earlier = failure_at(middle)
        good, bad, error = (good, middle, earlier) if earlier else (middle, bad, error)
    return (bad, error) if error else None


schedules = Schedules()
