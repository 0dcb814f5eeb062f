"""Notice dropout and batch norm that a validation leaves in eval mode."""

from __future__ import annotations

import sys
import weakref
from dataclasses import dataclass, field
from typing import Any

from .....evidence.base import Frame
from .....evidence.training import LeftInEvalMode, line_beside
from ....core import frames
from ....core.process import process
from ....training import owed_steps
from . import models
from .reading import held_by

# One such step may come from a `train()` that stands late in the loop.
_STEPS = 2
_NAMED = 50


@dataclass
class _Switch:
    """A call of `eval()` that no `train()` has undone."""

    model: weakref.ref[Any]
    place: Frame | None
    # The ids of the layers that it took out of train mode.
    layers: set[int]
    had_trained: bool
    was_all_training: bool
    # The ids of those that had stepped before it. Another one begins a new stage of the job.
    optimizers: set[int]
    has_validated: bool = False
    calls: int = 0
    steps: int = 0
    # For each call of the validation: its line in the function that calls `eval()`, or 0.
    validation_lines: set[int] = field(default_factory=set)
    training: list[Frame] = field(default_factory=list)


class Modes:
    def __init__(self) -> None:
        self._switches: dict[int, _Switch] = {}
        # By the id of each layer: whether it was in train mode when it last ran with gradients.
        self._trained: dict[int, bool] = {}
        # Those that drop values with a function, and not with a layer of torch's.
        self._dropping: set[int] = set()
        self._calls_since_backward = self._usual_calls = 0
        self._followed_up: set[str] = set()
        self._stepped: set[int] = set()

    def note_optimizer(self, optimizer: Any) -> None:
        """It may have the id of one that has been freed."""
        for known in (self._stepped, *(switch.optimizers for switch in self._switches.values())):
            known.discard(id(optimizer))

    def note_layer(self, layer: Any) -> None:
        self._trained[id(layer)] = layer.training

    def note_mask(self, layer: Any) -> None:
        (self._dropping.add if layer.training else self._dropping.discard)(id(layer))

    def _depends_on_mode(self, layer: Any) -> bool:
        kinds = sys.modules["torch"].nn.modules
        if isinstance(layer, kinds.dropout._DropoutNd):
            return bool(layer.p)
        is_norm = isinstance(layer, kinds.batchnorm._NormBase) and layer.track_running_stats
        return bool(is_norm or id(layer) in self._dropping)

    def before_switch(self, model: Any, is_training: bool) -> None:
        layers = {id(layer): layer for layer in model.modules()}
        if is_training:
            for key, switch in list(self._switches.items()):
                other = switch.model()
                if other is None or key in layers or any(x is model for x in other.modules()):
                    del self._switches[key]
        elif known := self._switches.get(id(model)):
            known.has_validated, known.calls = False, 0
        elif changed := {k for k, x in layers.items() if x.training and self._depends_on_mode(x)}:
            self._switches[id(model)] = _Switch(
                weakref.ref(model),
                frames.caller(),
                changed,
                any(map(self._trained.get, changed)),
                all(layer.training for layer in layers.values()),
                set(self._stepped),
            )

    def note_call(self, model: Any, has_gradients: bool) -> None:
        """Of a whole model. More calls than training makes are a validation with gradients on."""
        self._calls_since_backward += model.training and has_gradients
        own = {id(parameter) for parameter in model.parameters()} if self._switches else set()
        for switch in self._switches.values():
            if own and own <= _parameters_of(switch):
                switch.calls += 1
                is_extra = 0 < self._usual_calls < switch.calls
                switch.has_validated |= not has_gradients or is_extra
                lines = [frame for frame in frames.stack() if frame.user]
                switch.training = lines if has_gradients else []
                if not has_gradients:
                    switch.validation_lines.add(line_beside(switch.place, lines))
            if switch.has_validated and str(switch.place) not in self._followed_up:
                self._followed_up.add(str(switch.place))
                owed_steps.ask_for(_STEPS * len(models.optimizers))

    def before_backward(self) -> None:
        self._usual_calls = max(self._usual_calls, self._calls_since_backward)
        self._calls_since_backward = 0
        for switch in self._switches.values():
            switch.calls = 0

    def after_step(self, optimizer: Any) -> None:
        self._stepped.add(id(optimizer))
        stepped = (
            {id(p) for p in held_by(optimizer) if p.grad is not None} if self._switches else ()
        )
        for key, switch in list(self._switches.items()):
            if not _parameters_of(switch).intersection(stepped):
                continue
            stuck = [
                id(layer)
                for layer in switch.model().modules()  # type: ignore[union-attr]
                if id(layer) in switch.layers and not layer.training
                if self._trained.get(id(layer)) is False
            ]
            switch.steps += 1
            switch.had_trained &= id(optimizer) in switch.optimizers
            is_fault = switch.has_validated and stuck  # or else it is meant to train so
            if is_fault and switch.steps == _STEPS:
                _report(switch, stuck)
            if not is_fault or switch.steps == _STEPS:
                del self._switches[key]


def _parameters_of(switch: _Switch) -> set[int]:
    model = switch.model()
    return set() if model is None else {id(parameter) for parameter in model.parameters()}


def _report(switch: _Switch, stuck: list[int]) -> None:
    named = models.named_layers()
    layers = [f"{named[k][0]} ({type(named[k][1]).__name__})" for k in stuck if k in named]
    process.emit(
        LeftInEvalMode(
            layers[:_NAMED],
            switch.place,
            switch.training,
            switch.had_trained,
            switch.was_all_training,
            max(switch.validation_lines, default=0) * all(switch.validation_lines),
        )
    )


modes = Modes()
