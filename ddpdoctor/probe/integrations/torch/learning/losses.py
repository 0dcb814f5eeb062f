"""Record each backward pass with its loss, and the first loss that is not finite."""

from __future__ import annotations

import math
from typing import Any

from .....evidence.training import Backward, LossNotFinite, SteppedOnNonFinite
from ....core import frames
from ....core.process import process
from ....core.progress import progress
from ....shortening import position
from ....training.counters import counters
from ....training.fed import fed
from ..stand_in import marks
from . import models
from .reading import held_by, is_readable, is_zero, local

# On a storage: the `MadeBy` of the NaN or Inf in it.
MADE_BY = "_ddpdoctor_made_by"
_MOST_RECORDS = 5000


class Losses:
    def __init__(self) -> None:
        self.has_scaler = False
        # The latest loss that went through a scaler, and that scaler's state.
        self._unscaled: Any = None
        self.scaler_state: tuple[float, int] | None = None
        self._has_reported = self._is_unapplied = self._has_ruined = False

    def note_scaling(self, scaler: Any, loss: Any) -> None:
        if scaler.is_enabled():
            self.has_scaler, self._unscaled = True, loss
            if not progress.has_made_up_values:
                self.scaler_state = scaler.get_scale(), scaler._get_growth_tracker()

    def before_backward(self, outputs: Any, was_last_discarded: bool) -> None:
        record = Backward(counters.steps, frames.caller(), scaler=self.scaler_state)
        given, self._unscaled = outputs if self._unscaled is None else self._unscaled, None
        loss = local(given[0] if isinstance(given, (list, tuple)) and given else given)
        self._is_unapplied &= not was_last_discarded
        if is_readable(loss) and loss.numel() == 1 and not progress.has_made_up_values:
            value = float(loss.detach().real)
            record.is_finite = math.isfinite(value)
            record.loss = value if record.is_finite else None
            if not record.is_finite:
                self._note_non_finite(record, loss, math.isnan(value))
        fed.describe(record)
        position.describe(record)
        if counters.backwards < _MOST_RECORDS:
            process.emit(record)

    def _note_non_finite(self, record: Backward, loss: Any, is_nan: bool) -> None:
        self._is_unapplied = True
        if not self._has_reported:
            self._has_reported, made_by = True, getattr(marks.storage_of(loss), MADE_BY, None)
            loader, indexes = fed.samples_in_use()
            process.emit(
                LossNotFinite(
                    "NaN" if is_nan else "Inf", record.steps, record.place, made_by, loader, indexes
                )
            )

    def after_step(self, optimizer: Any) -> None:
        if self._is_unapplied and not self._has_ruined:
            readable = [p for p in held_by(optimizer) if is_readable(local(p))]
            ruined = [p for p in readable if not local(p).detach().isfinite().all()][:1]
            self._has_ruined = bool(ruined)
            is_empty = all(p.grad is None or is_zero(p.grad) for p in readable)
            # A fused optimizer skips a scaler's step itself.
            if ruined or not (self.has_scaler or is_empty):
                process.emit(SteppedOnNonFinite("".join(models.names_of(ruined))))
        self._is_unapplied = False


losses = Losses()
