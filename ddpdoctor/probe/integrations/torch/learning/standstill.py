"""Notice a job whose steps change nothing at all, or that never makes one."""

from __future__ import annotations

from typing import Any

from .....evidence.base import Frame
from .....evidence.job import FinishReason
from .....evidence.training import Standstill, StoodStill
from ....core import frames
from ....core.process import process
from ....core.progress import progress
from ....introspect import values
from ....shortening.policy import LONGEST_ACCUMULATION
from ....training.counters import counters
from . import models
from .losses import losses
from .reading import held_by, is_readable, local, rates_of, stamp
from .schedules import schedules

_FEWEST = 3
# A scaler halves its factor at each overflow. Gradients that overflow at this one always will.
_HOPELESS_SCALE = 2.0**-8


class StandstillWatch:
    def __init__(self) -> None:
        self._has_moved = self._had_gradient = self._is_as_at_first = False
        self._before: list[int] = []
        self._discarded = 0
        self._rates: set[tuple[float, ...]] = set()
        self._place: Frame | None = None
        self._at_first_backward: dict[int, Any] = {}

    def before_backward(self, was_last_discarded: bool) -> None:
        self._discarded += was_last_discarded
        if not counters.backwards:
            self._at_first_backward = _stamps()
        elif not counters.steps:  # the optimizer may be gone by the script's end
            self._is_as_at_first = bool(self._at_first_backward == _stamps() != {})

    def before_step(self, optimizer: Any) -> None:
        if not self._has_moved:
            self._before = _digests(optimizer)
            self._had_gradient |= any(p.grad is not None for p in held_by(optimizer))

    def after_step(self, optimizer: Any) -> None:
        if self._has_moved:
            return
        held, rates = held_by(optimizer), rates_of(optimizer)
        self._had_gradient |= any(p.grad is not None for p in held)
        self._rates.add(tuple(rates))
        self._place = frames.caller()
        # A library's optimizer may have a kernel that the stand-in leaves out.
        is_sure = type(optimizer).__module__.startswith("torch.") and not losses.has_scaler
        is_sure &= all(is_readable(local(p)) for p in held) and not progress.has_made_up_values
        may_move = self._had_gradient and (not rates or any(rates))
        self._has_moved = _digests(optimizer) != self._before or (may_move and not is_sure)

    def _why(self) -> Standstill | None:
        if not counters.steps:
            if losses.scaler_state and losses.scaler_state[0] < _HOPELESS_SCALE:
                return "skipped"
            is_long = counters.backwards > LONGEST_ACCUMULATION or not progress.training_skips
            is_long |= self._discarded >= _FEWEST  # so it is no accumulation
            is_stuck = is_long and self._is_as_at_first and not losses.has_scaler
            return "no-step" if is_stuck and counters.backwards >= _FEWEST else None
        if self._has_moved or counters.steps < _FEWEST or not self._rates:
            return None
        if not self._had_gradient:
            return "no-gradient"
        if len(self._rates) > 1 or schedules.has_stepped:  # it may be early in a warm-up
            return None
        return "no-effect" if any(next(iter(self._rates))) else "zero-rate"

    def on_finishing(self, reason: FinishReason) -> None:
        if reason == "end" and (why := self._why()):
            place = self._place or counters.backward_place
            process.emit(StoodStill(why, counters.steps or counters.backwards, place))


def _digests(optimizer: Any) -> list[int]:
    return [values.digest(local(p)) for p in held_by(optimizer) if is_readable(local(p))]


def _stamps() -> dict[int, Any]:
    held = (p for optimizer in list(models.optimizers.values()) for p in held_by(optimizer))
    return {id(parameter): stamp(parameter) for parameter in held}


standstill = StandstillWatch()
