"""Record the state that a step starts from: at first, and after the job has saved."""

from __future__ import annotations

import sys
from typing import Any

from .....evidence.resuming import StateAtStep
from ....core.process import process
from ....core.progress import progress
from ....training.counters import counters
from . import models
from .reading import held_by, is_readable, rates_of, sample
from .schedules import schedules

_TENSORS, _WITH_MOMENTS, _OPTIMIZERS = 200, 12, 8


def _spread(items: list[Any], most: int) -> list[Any]:
    return items[:: -(-len(items) // most) or 1]


def _sampled(named: list[tuple[str, Any]]) -> dict[str, list[float]]:
    found = {} if progress.has_made_up_values else {name: sample(t) for name, t in named}
    return {name: numbers for name, numbers in found.items() if numbers}


class States:
    def __init__(self) -> None:
        # The optimizers since the last save, and their parameters, by id.
        self._recorded: set[int] = set()
        self._count = self._skips_at_save = 0
        self._has_loaded = False

    def note_load(self) -> None:
        self._has_loaded = True

    def note_optimizer(self, optimizer: Any) -> None:
        """It may have the id of one that has been freed."""
        self._recorded.discard(id(optimizer))

    def note_save(self) -> None:
        self._recorded, self._count, self._skips_at_save = set(), 0, progress.training_skips

    def before_step(self, optimizer: Any) -> None:
        # A distributed checkpoint makes an empty step, to have a state to load into.
        is_empty = not counters.backwards and any(p.grad is not None for p in held_by(optimizer))
        if id(optimizer) in self._recorded or self._count >= _OPTIMIZERS or is_empty:
            return
        held = held_by(optimizer)
        named = list(zip(models.names_of(held), held))
        # Another optimizer's step may have changed one that both hold.
        own = [(name, p) for name, p in named if id(p) not in self._recorded]
        stateful = [(name, optimizer.state[p]) for name, p in named if optimizer.state.get(p)]
        moments = [
            (f"{key} of {name}", value)
            for name, state in _spread(stateful, _WITH_MOMENTS)
            for key, value in (state.items() if isinstance(state, dict) else ())
            if sys.modules["torch"].is_tensor(value)
        ]
        process.emit(
            StateAtStep(
                named[0][0] if named else "",
                rates_of(optimizer),
                len(stateful),
                _sampled(_spread(own, _TENSORS)),
                _sampled(moments),
                {} if self._count else _sampled(_spread(_followers(), _TENSORS)),
                schedules.of(optimizer),
                self._has_loaded,
                progress.training_skips > self._skips_at_save,
            )
        )
        self._recorded |= {id(optimizer), *map(id, held)}
        self._count += 1


def _followers() -> list[tuple[str, Any]]:
    held = {id(p) for optimizer in list(models.optimizers.values()) for p in held_by(optimizer)}
    # Other buffers have taken in this step's batch. A count of batches stands for them.
    counts = [
        (f"{path}.{name}", buffer.float())
        for path, layer in models.named_layers().values()
        for name, buffer in layer._buffers.items()
        if is_readable(buffer) and not (buffer.dim() or buffer.is_floating_point())
    ]
    return [(name, p) for name, p, _ in models.named_parameters() if id(p) not in held] + counts


states = States()
