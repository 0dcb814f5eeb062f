"""Notice that a loop keeps more descriptors or memory with every turn."""

from __future__ import annotations

import contextlib
import os
import resource
import weakref
from typing import Any

from ...evidence.base import Frame
from ...evidence.rehearsal import Growth, Resource
from ..core.process import process
from ..introspect import descriptors, usage

# A bounded window of recent values also grows at first, so a growing loop gets this many turns.
_CONFIRMING_TURNS = 300
# Memory often grows as a model warms up, and a slow one is not worth waiting for.
_CONFIRMING_SECONDS = {"descriptors": 60.0, "memory": 10.0}
_LEAST_PER_TURN = {"descriptors": 0.3, "memory": 256 << 10}
_MEMORY_TO_SPEND = 1 << 30


# Counting these, and not their descriptors, leaves out the batches that are still in flight.
_delivered: list[weakref.ref[Any]] = []


def note_delivered(holders: list[Any]) -> None:
    """Objects from a worker, each of which holds a descriptor for as long as it lives."""
    with contextlib.suppress(TypeError):
        _delivered.extend(map(weakref.ref, holders))


def _tensors_kept() -> int:
    _delivered[:] = [storage for storage in _delivered if storage() is not None]
    return len(_delivered)


class Meter:
    def __init__(self) -> None:
        self._values: dict[Resource, list[int]] = {"descriptors": [], "memory": []}
        self._limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]

    def sample(self) -> None:
        with contextlib.suppress(OSError):
            self._values["descriptors"].append(descriptors.count() + _tensors_kept())
            self._values["memory"].append(usage.private_memory(os.getpid()))

    def _growing(self) -> dict[Resource, float]:
        rises = {
            name: usage.slope(seen, _LEAST_PER_TURN[name]) for name, seen in self._values.items()
        }
        return {name: rise for name, rise in rises.items() if rise}

    def wants_more(self, seconds: float) -> bool:
        opened, memory = self._values["descriptors"], self._values["memory"]
        if not memory or len(opened) >= _CONFIRMING_TURNS or process.plan.side_run:
            return False
        budget = min(_MEMORY_TO_SPEND, process.plan.free_memory // 8)
        has_room = opened[-1] < 0.8 * self._limit and memory[-1] - memory[0] < budget
        return has_room and any(seconds < _CONFIRMING_SECONDS[name] for name in self._growing())

    def report(self, place: Frame, fills: list[str], length: int | None) -> None:
        for name, rise in self._growing().items():
            seen = self._values[name]
            process.emit(Growth(name, place, rise, len(seen), length, seen[-1], self._limit, fills))
