"""Divide the job into steps and batches, and record the one of each kind that needs the most."""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from ...evidence.full_size import MemoryPeak, Phase
from ..core import attribution, events, frames
from ..core.patching import Call
from ..core.process import process
from ..core.registry import Event
from .ledger import Ledger

# Asked to say which blocks are parameters, gradients and optimizer state.
LABELLING: Event[Callable[[], None]] = Event()
# A peak is recorded at once if it is this much above the last, and else when the script ends.
_NOTABLE_RISE = 1.02
_MOST_CHANGES = 500_000
_FEWEST_LAYERS = 4

ledger = Ledger(lambda: frames.user_line(sys._getframe()))


class _Window:
    def __init__(self) -> None:
        self.batch: list[list[int]] | None = None
        self.is_training = self.has_backward = self.has_gradients = False
        # By class: what each call of such a layer has left behind, beside its output.
        self.left_by_layers: dict[str, list[int]] = defaultdict(list)

    @property
    def phase(self) -> Phase:
        if self.has_backward or self.is_training:
            return "training"
        return "other" if self.batch is None else "validation"

    def best_to_checkpoint(self) -> tuple[int, str]:
        """One layer's activations come back whenever it is computed again."""
        savings = [
            (sum(sizes) - max(sizes), name)
            for name, sizes in self.left_by_layers.items()
            if len(sizes) >= _FEWEST_LAYERS
        ]
        return max(savings, default=(0, ""))


class Forecast:
    def __init__(self) -> None:
        self.is_on = self._is_sharded = False
        self.savers: set[str] = set()
        self._window = _Window()
        self._best: dict[Phase, MemoryPeak] = {}
        self._recorded: dict[Phase, int] = {}

    def turn_on(self) -> None:
        self.is_on = True

    def sharding(self, real: Call, /, *args: Any, **kwargs: Any) -> Any:
        """A wrapper for a call after which a rank's share depends on the number of ranks."""
        self._is_sharded = True
        return real(*args, **kwargs)

    def note_forward(self, batch: list[list[int]], trains: bool, has_gradients: bool) -> None:
        """The job calls a model. Until it steps, all calls after a training one belong together."""
        if self._window.phase != "training" or len(ledger.changes) > _MOST_CHANGES:
            self.close_window()
        window = self._window
        window.batch = window.batch or batch
        window.is_training |= trains and has_gradients
        window.has_gradients |= has_gradients
        window.left_by_layers.clear()

    def note_layer(self, name: str, left_behind: int) -> None:
        self._window.left_by_layers[name].append(max(0, left_behind))

    def note_backward(self) -> None:
        self._window.has_backward = True

    @attribution.our_own_work()
    def close_window(self) -> None:
        window, self._window = self._window, _Window()
        best = self._best.get(window.phase)
        if ledger.peak_place is not None and ledger.peak > (best.size if best else 0):
            LABELLING.emit()
            recomputable, layer = window.best_to_checkpoint()
            self._best[window.phase] = MemoryPeak(
                window.phase,
                ledger.course(),
                frames.frame_at(*ledger.peak_place) if ledger.peak_place[0] else None,
                window.batch or [],
                process.world_size,
                self._is_sharded,
                ledger.float32_share("activations"),
                layer,
                recomputable,
                window.has_gradients,
                sorted(self.savers),
            )
            self._record(_NOTABLE_RISE)
        ledger.begin_window()

    def _record(self, rise: float) -> None:
        for phase, peak in self._best.items():
            if peak.size > rise * self._recorded.get(phase, 0):
                self._recorded[phase] = peak.size
                process.emit(peak)

    def finish(self, reason: Any) -> None:
        self.close_window()
        self._record(1)


forecast = Forecast()


def install() -> None:
    events.after_backward.add(forecast.note_backward)
    events.after_step.add(lambda optimizer: forecast.close_window())
    events.finishing.add(forecast.finish)
