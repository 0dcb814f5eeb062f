"""Run copies of the job's learning-rate schedulers ahead of it."""

from __future__ import annotations

import contextlib
import copy
import math
import warnings
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any
from weakref import WeakValueDictionary

from .....evidence.base import Frame
from .....evidence.resuming import Schedule
from .....evidence.training import SchedulerRunsOut
from ....core import frames
from ....core.process import process
from ....introspect import source
from ....shortening import position
from .reading import rates_of

_STEPPED_THROUGH, _STEPS_AHEAD, _EVERY = 20_000, 1000, 10


@dataclass
class _Known:
    built_at: Frame | None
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
        self._live[id(scheduler)], self._known[id(scheduler)] = scheduler, _Known(frames.caller())
        for part in getattr(scheduler, "_schedulers", ()):
            self._live.pop(id(part), None)

    def note_save(self) -> None:
        for key, scheduler in list(self._live.items()):
            self._known[key].count_at_save = _count_of(scheduler)

    def of(self, optimizer: Any) -> list[Schedule]:
        """Those that go by their own count. An optimizer's wrapper has the same groups."""
        return [
            Schedule(type(each).__name__, _count_of(each), known.count_at_save, _rates_ahead(each))
            for key, each in list(self._live.items())
            if each.optimizer.param_groups is optimizer.param_groups
            if not (known := self._known[key]).is_told
        ]

    def after_step(self, scheduler: Any, is_told: bool) -> None:
        self.has_stepped, known = True, self._known.get(id(scheduler))
        if known is None or id(scheduler) not in self._live:
            return
        known.calls, known.is_told = known.calls + 1, known.is_told or is_told
        turns = None if known.is_settled or known.is_told else position.turns()
        if turns is None or process.plan.side_run:
            return
        # Its second call shows how many turns lie between two.
        period, known.turn = turns.so_far - (known.turn or turns.so_far), turns.so_far
        if period and turns.in_real_job < math.inf:
            known.is_settled = True
            _report_end(scheduler, known, turns, period)


def _report_end(scheduler: Any, known: _Known, turns: position.Turns, period: int) -> None:
    place, left = frames.caller(), int(turns.in_real_job - turns.so_far) // period
    is_spared = place is None or source.is_bounded_or_tried(place.file, place.line)
    if is_spared or not (failure := _first_failure(scheduler, left)):
        return
    step, error = failure
    process.emit(
        SchedulerRunsOut(
            type(scheduler).__name__,
            known.calls + step,
            known.calls + left,
            turns.is_certain,
            frames.describe(error).short_headline,
            place,
            known.built_at,
        )
    )


def _count_of(scheduler: Any) -> int:
    parts = getattr(scheduler, "_schedulers", [scheduler])
    return int(getattr(scheduler, "last_epoch", getattr(parts[0], "last_epoch", 0)))


def _detached(scheduler: Any, optimizer: Any = None) -> Any:
    """A copy that steps an optimizer without parameters. A deep one might take the model along."""
    if optimizer is None:
        real = scheduler.optimizer
        groups = [copy.deepcopy({**group, "params": []}) for group in real.param_groups]
        optimizer = SimpleNamespace(param_groups=groups, defaults=real.defaults, step=len)
    other = copy.copy(scheduler)
    for name, value in vars(scheduler).items():
        if isinstance(value, (list, dict)):
            setattr(other, name, copy.copy(value))
        elif value is not scheduler and _is_scheduler_of(value, scheduler.optimizer):
            setattr(other, name, _detached(value, optimizer))
    other.optimizer = optimizer
    if hasattr(scheduler, "_schedulers"):
        other._schedulers = [_detached(part, optimizer) for part in scheduler._schedulers]
    return other


def _is_scheduler_of(value: Any, optimizer: Any) -> bool:
    return getattr(value, "__dict__", {}).get("optimizer") is optimizer


def _is_safe_to_copy(scheduler: Any) -> bool:
    """A `step` of the job's own may log, or set the rates of an optimizer that it holds."""
    parts = getattr(scheduler, "_schedulers", ())
    return type(scheduler).step.__module__.startswith("torch.") and all(
        map(_is_safe_to_copy, parts)
    )


def _step(scheduler: Any) -> Exception | None:
    try:
        scheduler.step()
    except Exception as error:
        return error
    return None


@contextlib.contextmanager
def _silently() -> Any:
    with warnings.catch_warnings(), contextlib.redirect_stdout(None):
        warnings.simplefilter("ignore")
        yield


def _rates_ahead(scheduler: Any) -> list[float]:
    if not _is_safe_to_copy(scheduler):
        return []
    other, rates = _detached(scheduler), list[float]()
    with _silently():
        for step in range(_STEPS_AHEAD):
            if _step(other):
                break
            rates += rates_of(other.optimizer)[:1] * (step < _EVERY or step % _EVERY == 0)
    return rates


def _first_failure(scheduler: Any, steps: int) -> tuple[int, Exception] | None:
    """Of so many more steps. Beyond those that it has time for, it halves the range."""
    if not _is_safe_to_copy(scheduler):
        return None
    other = _detached(scheduler)
    with _silently():
        for step in range(1, min(steps, _STEPPED_THROUGH) + 1):
            if error := _step(other):
                # If it fails at once, that may be for being a copy; the job will show it.
                return (step, error) if step > 1 else None
        good, bad = _STEPPED_THROUGH, steps
        error = _failure_after(other, bad - _STEPPED_THROUGH) if bad > good else None
        while error and bad - good > 1:
            middle = (good + bad) // 2
            earlier = _failure_after(other, middle - _STEPPED_THROUGH)
            good, bad, error = (good, middle, earlier) if earlier else (middle, bad, error)
    return (bad, error) if error else None


def _failure_after(scheduler: Any, steps: int) -> Exception | None:
    other = _detached(scheduler)
    for each in (other, *getattr(other, "_schedulers", ())[-1:]):
        each.last_epoch = _count_of(each) + steps - 1
    return _step(other)


schedules = Schedules()
