"""Find parameters that get gradients and never change, and those that the model has dropped."""

from __future__ import annotations

from typing import Any, NamedTuple

from .....evidence.base import Frame
from .....evidence.training import LeftOut, Untrained
from ....core import frames
from ....core.process import process
from ....training.counters import counters
from . import models
from .reading import Stamp, held_by, sample, stamp

# A job that updates them itself may do so after the optimizer's step.
_STEPS_WAITED = 2


class _First(NamedTuple):
    """A parameter when it first got a gradient."""

    steps: int
    stamp: Stamp | None
    sample: list[float]


class LeftOutParameters:
    """Parameters are known by their ids."""

    def __init__(self) -> None:
        self._place: Frame | None = None
        # As they were when an optimizer was built: their names, and the frozen ones.
        self._names: dict[int, str] = {}
        self._frozen: set[int] = set()
        self._with_gradient: set[int] = set()
        # They have been in an optimizer, or have changed.
        self._trained: set[int] = set()
        self._loose: dict[int, _First] = {}
        self._reported: tuple[set[int], set[int]] = set(), set()
        self._has_masters = False

    def note_optimizer(self, optimizer: Any) -> None:
        """One that is built for each batch, as by an attack on the input, holds no layer's."""
        held = {id(parameter) for parameter in held_by(optimizer)}
        if self._names and held <= self._trained:
            return
        named = list(models.named_parameters())
        if any(id(parameter) in held for _, parameter, _ in named):
            self._place = frames.caller()
            self._names.update({id(p): name for name, p, _ in reversed(named)})
            self._frozen |= {id(p) for _, p, _ in named if not p.requires_grad}

    def after_backward(self, written: set[int]) -> None:
        self._with_gradient |= written
        self._trained |= _held().keys()
        new = written - self._trained - self._loose.keys()
        for key, parameter in _used().items() if new else ():
            if key in new:
                self._loose[key] = _First(counters.steps, stamp(parameter), sample(parameter))

    def before_step(self, optimizer: Any) -> None:
        """Mixed precision may give the optimizer copies, and copy them back in native code."""
        used = _used() if self._loose and not self._has_masters else {}
        loose = sum(used[key].numel() for key in self._loose.keys() & used.keys())
        copies = (p for p in held_by(optimizer) if id(p) not in used and p.grad is not None)
        if loose and sum(p.numel() for p in copies) * 2 * process.world_size >= loose:
            self._has_masters = True

    def after_step(self) -> None:
        held, used = _held(), _used()
        self._trained |= held.keys()
        for key, first in list(self._loose.items()):
            now = used.get(key)
            if now is not None and (stamp(now), sample(now)) != first[1:]:
                self._trained.add(key)
            if now is None or key in self._trained:
                del self._loose[key]
        waited = counters.steps - _STEPS_WAITED + 1
        loose = {k for k, first in self._loose.items() if first.steps <= waited}
        loose = set() if self._has_masters else loose
        unused = (held.keys() & self._names.keys()) - used.keys() - self._with_gradient
        if (loose, unused) != self._reported:
            self._reported = loose, unused
            self._report(loose, unused)

    def _report(self, loose: set[int], unused: set[int]) -> None:
        names: dict[LeftOut, list[str]] = {}
        now: dict[str, int] = {}
        for name, parameter, layer in models.named_parameters():
            if id(parameter) in loose and id(parameter) not in now.values():
                names.setdefault(self._reason(name, parameter, layer), []).append(name)
            now[name] = id(parameter)
        # Its name leads to another parameter now, or to none in a model that is still there.
        roots = {_model_of(name) for name in now}
        gone = [self._names[key] for key in unused - set(now.values())]
        orphans = sorted(name for name in gone if _model_of(name) in roots)
        process.emit(Untrained(names, orphans, self._place))

    def _reason(self, name: str, parameter: Any, layer: Any) -> LeftOut:
        if id(parameter) in self._frozen:
            return "thawed"
        held = (self._names[key] for key in _held().keys() & self._names.keys())
        if id(parameter) not in self._names and _model_of(name) in map(_model_of, held):
            return "added"
        return "kept" if models.was_given_weights(layer) or not layer.training else "forgotten"


def _model_of(name: str) -> str:
    return name.removeprefix("self.").partition(".")[0]


def _held() -> dict[int, Any]:
    return {id(p): p for optimizer in list(models.optimizers.values()) for p in held_by(optimizer)}


def _used() -> dict[int, Any]:
    layers = list(models.layers_run.values())
    return {id(p): p for layer in layers for _, p in models.own_parameters(layer)}


left_out = LeftOutParameters()
