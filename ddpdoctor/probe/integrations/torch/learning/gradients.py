"""Follow each gradient from its backward pass to the step that applies it."""

from __future__ import annotations

import itertools
from collections import Counter
from typing import Any, Literal

from .....evidence.training import StaleGradients
from ....core import frames
from ....core.process import process
from ....training.counters import counters
from . import models
from .reading import Stamp, held_by, is_zero, stamp

_NAMED = 20
Kind = Literal["carried", "cleared"]
_numbers = itertools.count()


class _Ledger:
    """Of one optimizer. Parameters are known by their ids."""

    def __init__(self) -> None:
        self.number, self.steps = next(_numbers), 0
        # The gradients that still hold what its last step applied, and those added to since.
        self.spent: dict[int, Stamp | None] = {}
        self.carried: set[int] = set()
        # Another optimizer has stepped since they were added to; and then they were added to again.
        self.is_interrupted = self.has_others_gradients = False
        self.wrong: Counter[Kind] = Counter()
        self.names: dict[Kind, list[str]] = {}


class Gradients:
    def __init__(self) -> None:
        self._ledgers: dict[int, _Ledger] = {}
        self._stamps: dict[int, Stamp | None] = {}
        # Those that a backward pass has written since any optimizer's last step.
        self._fresh: set[int] = set()
        self._cleared: list[Any] = []

    def note_optimizer(self, optimizer: Any) -> None:
        self._ledgers = {key: old for key, old in self._ledgers.items() if key in models.optimizers}
        self._ledgers[id(optimizer)] = _Ledger()

    def _ledger_of(self, optimizer: Any) -> _Ledger:
        if id(optimizer) not in self._ledgers:  # a copy, which no constructor has built
            self._ledgers[id(optimizer)] = _Ledger()
        return self._ledgers[id(optimizer)]

    def before_backward(self) -> bool:
        """Whether the last pass's gradients have been thrown away, with no step."""
        watched, earlier = _watched(), self._stamps
        self._stamps = {key: stamp(parameter.grad) for key, parameter in watched.items()}
        for ledger in self._ledgers.values():
            ledger.spent = {
                key: old
                for key, old in ledger.spent.items()
                if old and self._stamps.get(key) == old and not is_zero(watched[key].grad)
            }
            ledger.carried &= ledger.spent.keys()
        return bool(self._fresh) and all(self._stamps.get(k) != earlier.get(k) for k in self._fresh)

    def after_backward(self) -> set[int]:
        """The ids of the parameters that have got a gradient."""
        watched, before = _watched(), self._stamps
        self._stamps = {key: stamp(parameter.grad) for key, parameter in watched.items()}
        written = {key for key, now in self._stamps.items() if now and now != before.get(key)}
        for ledger in self._ledgers.values():
            added_to = written & ledger.spent.keys()
            ledger.carried |= added_to
            ledger.has_others_gradients |= ledger.is_interrupted and bool(added_to)
            ledger.spent.update({key: self._stamps[key] for key in added_to})
        self._cleared = []  # the step has a closure
        if not all(is_zero(watched[key].grad) for key in written):
            self._fresh |= written
        return written

    def before_step(self, optimizer: Any) -> None:
        ledger, held = self._ledger_of(optimizer), held_by(optimizer)
        for parameter in held:  # it may have been clipped, but not replaced
            old, now = ledger.spent.get(id(parameter)), stamp(parameter.grad)
            if old and (now is None or now[0] != old[0]):
                ledger.carried.discard(id(parameter))
        is_empty = all(p.grad is None or is_zero(p.grad) for p in held)
        self._cleared = [p for p in held if id(p) in self._fresh] if is_empty else []

    def after_step(self, optimizer: Any) -> None:
        ledger, held = self._ledger_of(optimizer), held_by(optimizer)
        ledger.steps += 1
        found: dict[Kind, list[Any]] = {
            "carried": [p for p in held if id(p) in ledger.carried and not self._cleared],
            "cleared": self._cleared,
        }
        for kind, parameters in found.items():
            ledger.wrong[kind] += bool(parameters)
            if parameters and kind not in ledger.names:
                ledger.names[kind] = models.names_of(parameters)[:_NAMED]
        for kind, names in ledger.names.items():
            process.emit(
                StaleGradients(
                    ledger.number,
                    kind,
                    names,
                    ledger.wrong[kind],
                    ledger.steps,
                    frames.caller(),
                    counters.backward_place,
                    models.variable_of(optimizer),
                    ledger.has_others_gradients,
                )
            )
        ledger.spent, ledger.carried = {id(p): stamp(p.grad) for p in held}, set()
        for each in self._ledgers.values():
            each.is_interrupted = bool(each.carried)
        self._fresh, self._cleared = set(), []


def _watched() -> dict[int, Any]:
    held = [p for optimizer in list(models.optimizers.values()) for p in held_by(optimizer)]
    used = [
        p for layer in list(models.layers_run.values()) for _, p in models.own_parameters(layer)
    ]
    return {id(p): p for p in (*held, *used) if p.is_leaf}


gradients = Gradients()
