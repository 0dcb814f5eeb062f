"""Shorten the engines of Ignite, on which MONAI's are built, through their own events."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable
from typing import Any

from .. import state
from ..hooks import when_imported, wrap
from ..loaders.subject import length_of
from . import clock, doubts, loops

Call = Callable[..., Any]


class _Shortener:
    """Counts, and never looks at the time, so that all ranks stop at the same batch."""

    def __init__(self) -> None:
        self._epochs = self._batches = 0
        self._start, self._was_cut = clock.read(), False

    def begin_epoch(self, engine: Any) -> None:
        data = engine.state.dataloader
        if self._was_cut and data is not None and length_of(data) == engine.state.epoch_length:
            engine.set_data(data)  # as the end of the loader would have
        self._batches, self._start, self._was_cut = 0, clock.read(), False

    def end_batch(self, engine: Any) -> None:
        self._batches += 1
        has_trained = clock.since(self._start).backwards > 0
        is_accumulating = has_trained and clock.has_unapplied_gradients
        if self._batches >= state.plan.steps + (loops.LONGEST_ACCUMULATION * is_accumulating):
            self._was_cut = True
            doubts.note_cut(is_evaluation=not has_trained)
            engine.terminate_epoch()

    def end_epoch(self, engine: Any) -> None:
        self._epochs, clock.steps_since_turn = self._epochs + 1, 0
        if self._epochs >= state.plan.epochs and engine.state.epoch != engine.state.max_epochs:
            doubts.note_cut(is_evaluation=False)
            engine.terminate()


def _run(real: Call, engine: Any, /, *args: Any, **kwargs: Any) -> Any:
    events, shortener = sys.modules["ignite.engine.events"].Events, _Shortener()
    with contextlib.ExitStack() as handlers:
        for event, handler in (
            (events.EPOCH_STARTED, shortener.begin_epoch),
            (events.ITERATION_COMPLETED, shortener.end_batch),
            (events.EPOCH_COMPLETED, shortener.end_epoch),
        ):
            handlers.enter_context(engine.add_event_handler(event, handler))
        return real(engine, *args, **kwargs)


def _filter(real: Call, event: Any, /, *args: Any, **when: Any) -> Any:
    """Bring `every=5000` forward."""
    if type(when.get("every")) is int:
        most = state.plan.epochs if "EPOCH" in event.name else state.plan.steps
        when["every"] = min(when["every"], most)
    return real(event, *args, **when)


def install() -> None:
    when_imported("ignite.engine.engine", lambda module: wrap(module.Engine, "run", _run))
    when_imported(
        "ignite.engine.events",
        lambda module: wrap(module.CallableEventWithFilter, "__call__", _filter),
    )
