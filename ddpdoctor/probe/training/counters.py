"""Count what the job does: batches, forward passes, backward passes and optimizer steps."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any, NamedTuple
from weakref import WeakSet, WeakValueDictionary

from ...evidence.base import Frame
from ...evidence.job import NotExamined
from ...evidence.rehearsal import Stepped
from ...evidence.resuming import STEPS_COMPARED
from ..core import events, frames
from ..core.patching import Call
from ..core.process import process
from ..core.progress import progress
from ..lifecycle import stopping
from ..loaders import passes

# For a loop inside a library that we have no setting for, in multiples of the steps asked for.
_RUNAWAY_FACTOR = 25
# A side run makes the first number of steps; up to the second while an optimizer has made none.
_FEW_STEPS, _STEPS_FOR_ALL = 2, 8


class Reading(NamedTuple):
    batches: int
    forwards: int
    backwards: int
    steps: int
    collectives: int


class Counters:
    """The methods that take `real` are wrappers, which an integration puts on its framework."""

    def __init__(self) -> None:
        self.batches = self.forwards = self.backwards = self.steps = self.collectives = 0
        # The sum of all but the collectives: if it has not moved, the job has done no work.
        self.work = 0
        # Above 0 inside a model, a backward pass or a loader, whose loops must run to their end.
        self.depth = self.loaders_running = 0
        self.has_unapplied_gradients = False
        self.backward_place: Frame | None = None
        self.models: WeakSet[Any] = WeakSet()
        self._has_optimizer = self._in_backward = False
        self._first_model = self._steps_since_turn = 0
        self._stepping: list[Any] = []
        self._unstepped: WeakValueDictionary[int, Any] = WeakValueDictionary()
        self._rates: list[float] = []

    def read(self) -> Reading:
        return Reading(self.batches, self.forwards, self.backwards, self.steps, self.collectives)

    def since(self, earlier: Reading) -> Reading:
        return Reading(*(now - then for now, then in zip(self.read(), earlier)))

    def is_job(self) -> bool:
        """Only the main thread counts. What others do comes at different times on each rank."""
        is_main = threading.current_thread() is threading.main_thread()
        return is_main and not process.is_loading_in_this_thread()

    def fetch(self, call: Callable[[], Any]) -> Any:
        """Run a loader's own code."""
        if not self.is_job():
            return call()
        self.depth, self.loaders_running = self.depth + 1, self.loaders_running + 1
        try:
            return call()
        finally:
            self.depth, self.loaders_running = self.depth - 1, self.loaders_running - 1

    def note_batch(self) -> None:
        self.batches, self.work = self.batches + 1, self.work + 1

    def note_collective(self) -> None:
        self.collectives += 1

    def note_turn(self) -> None:
        """A loop that we can shorten has gone round."""
        self._steps_since_turn = 0

    def take_model(self) -> int:
        """The id of the first model that ran since the last call; 0 if none did."""
        model, self._first_model = self._first_model, 0
        return model

    def forward(self, real: Call, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self.depth or not self.is_job():
            return real(module, *args, **kwargs)
        # A transform is a module too, but has no parameters; a loop over it builds the dataset.
        if next(iter(module.parameters()), None) is not None:
            self.forwards, self.work = self.forwards + 1, self.work + 1
            self._first_model = self._first_model or id(module)
            if type(module).__hash__ is not None:
                self.models.add(module)
        self.depth += 1
        try:
            return real(module, *args, **kwargs)
        finally:
            self.depth -= 1

    def backward(self, real: Call, /, *args: Any, **kwargs: Any) -> Any:
        process.refuse_in_reimport("trains")
        if self._in_backward or not self.is_job():
            return real(*args, **kwargs)
        self.depth, self._in_backward, self.backward_place = self.depth + 1, True, frames.caller()
        try:
            result = real(*args, **kwargs)
        finally:
            self.depth, self._in_backward = self.depth - 1, False
        self.backwards, self.work = self.backwards + 1, self.work + 1
        self.has_unapplied_gradients = True
        events.after_backward.emit()
        if not self._has_optimizer:
            self.note_step()
        return result

    def new_optimizer(self, real: Call, /, *args: Any, **kwargs: Any) -> None:
        self._has_optimizer = True
        if process.plan.side_run == "resume":
            self._unstepped[id(args[0])] = args[0]
        passes.note_optimizer()
        real(*args, **kwargs)

    def before_step(self, optimizer: Any, *details: Any) -> None:
        """One optimizer may step another, or its own base class. Only the outermost counts."""
        if self.is_job():
            self._stepping.append(optimizer)
            self._unstepped.pop(id(optimizer), None)
            if len(self._stepping) == 1:
                events.before_step.emit(optimizer)

    def after_step(self, optimizer: Any, *details: Any) -> None:
        is_known = self.is_job() and self._stepping and self._stepping.pop() is optimizer
        if is_known and not self._stepping:
            events.after_step.emit(optimizer)
            self.note_step()

    def note_rates(self, rates: list[float]) -> None:
        """The learning rates of the step that is ending."""
        self._rates = rates

    def note_step(self) -> None:
        self.steps, self.work, self.has_unapplied_gradients = self.steps + 1, self.work + 1, False
        self._steps_since_turn += 1
        progress.note_step()
        process.emit(Stepped(self.steps, self._rates))
        enough = STEPS_COMPARED if process.plan.side_run == "resume" else _FEW_STEPS
        enough = _STEPS_FOR_ALL if self._unstepped else enough
        if process.plan.stops_early and self.steps >= enough:
            stopping.stop("step")
        if self._steps_since_turn > _RUNAWAY_FACTOR * process.plan.steps:
            why = "its training loop is in a library that ddpdoctor cannot shorten"
            process.emit(NotExamined(f"the script after step {self.steps}", why))
            stopping.stop("step")


counters = Counters()
