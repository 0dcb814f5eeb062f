"""Shorten the engines of Ignite, on which MONAI's are built, through their own events."""

from __future__ import annotations

import contextlib
import sys
from typing import Any

from ..core.integration import Integration
from ..core.patching import Call, wrap
from ..core.process import process
from ..introspect.values import length_of
from ..shortening import artifacts, policy
from ..training.counters import counters


class _Shortener:
    """Counts, and never looks at the time, so that all ranks stop at the same batch."""

    def __init__(self) -> None:
        self._epochs = self._batches = 0
        self._start, self._was_cut = counters.read(), False

    def begin_epoch(self, engine: Any) -> None:
        data = engine.state.dataloader
        if self._was_cut and data is not None and length_of(data) == engine.state.epoch_length:
            engine.set_data(data)  # as the end of the loader would have
        self._batches, self._start, self._was_cut = 0, counters.read(), False

    def end_batch(self, engine: Any) -> None:
        self._batches += 1
        has_trained = counters.since(self._start).backwards > 0
        is_accumulating = has_trained and counters.has_unapplied_gradients
        if self._batches >= process.plan.steps + (policy.LONGEST_ACCUMULATION * is_accumulating):
            self._was_cut = True
            artifacts.note_cut(is_evaluation=not has_trained)
            engine.terminate_epoch()

    def end_epoch(self, engine: Any) -> None:
        self._epochs += 1
        counters.note_turn()
        if self._epochs >= process.plan.epochs and engine.state.epoch != engine.state.max_epochs:
            artifacts.note_cut(is_evaluation=False)
            engine.terminate()


def _run(real: Call, engine: Any, /, *args: Any, **kwargs: Any) -> Any:
    moments, shortener = sys.modules["ignite.engine.events"].Events, _Shortener()
    with contextlib.ExitStack() as handlers:
        for event, handler in (
            (moments.EPOCH_STARTED, shortener.begin_epoch),
            (moments.ITERATION_COMPLETED, shortener.end_batch),
            (moments.EPOCH_COMPLETED, shortener.end_epoch),
        ):
            handlers.enter_context(engine.add_event_handler(event, handler))
        return real(engine, *args, **kwargs)


def _filter(real: Call, event: Any, /, *args: Any, **when: Any) -> Any:
    """Bring `every=5000` forward."""
    if type(when.get("every")) is int:
        most = process.plan.epochs if "EPOCH" in event.name else process.plan.steps
        when["every"] = min(when["every"], most)
    return real(event, *args, **when)


INTEGRATION = Integration(
    "ignite",
    "0.5",
    patches={
        "shortening": [
            wrap("ignite.engine.engine", "Engine.run", _run, "the end of Ignite's training"),
            wrap("ignite.engine.events", "CallableEventWithFilter.__call__", _filter),
        ]
    },
)
