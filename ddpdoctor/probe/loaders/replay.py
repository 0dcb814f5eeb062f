"""Feed the job's own loop with batches that a trial delivered, and cut the loop short.

The job so gets to its first step, and builds its other loaders, even where its own workers would
hang or die. A crash that follows is confirmed in another attempt, with the real loader.
"""

from __future__ import annotations

import copy
import time
from typing import Any

from .. import ending, state
from .subject import Subject

# Ranks must leave a loop at the same step, so they count; a single process may watch the clock.
_BATCHES_FOR_RANKS = 8
_LOOP_SECONDS = 3.0
# When a script that never trains has shown nothing new for this long, it is stopped.
_ENDLESS_SECONDS = 8.0
_ENDLESS_BATCHES = 3000
_PEEKS = 3

_served = 0
_looping_since = 0.0


def note_new_loader() -> None:
    global _served
    _served = 0


def detached(batch: Any) -> Any:
    """A copy that holds no shared memory or descriptor."""
    try:
        return copy.deepcopy(batch)
    except Exception:
        return batch


def _stop_if_endless() -> None:
    global _served, _looping_since
    _served += 1
    if _served <= _PEEKS:
        _looping_since = time.monotonic()
    elif _served > _ENDLESS_BATCHES or (
        _served > 2 * _PEEKS and time.monotonic() - _looping_since > _ENDLESS_SECONDS
    ):
        ending.stop("endless")


class Replay:
    def __init__(self, subject: Subject) -> None:
        self._subject = subject
        self._position = 0
        self._started = 0.0
        self._length = len(subject.batches) if subject.batches_are_epoch else subject.epoch_length
        # A sampler with no end belongs to a loop that counts its own steps.
        self._is_endless = self._length is None and subject.index_batches is not None

    def __iter__(self) -> Replay:
        return self

    def __len__(self) -> int:
        return len(self._subject.loader)

    def __next__(self) -> Any:
        batches = self._subject.batches
        ending.spent_loaders.add(self._subject.key)
        if self._length is not None and self._position >= self._length:
            raise StopIteration
        if self._position and not self._is_endless and self._has_had_enough():
            state.cut_short = True
            raise StopIteration
        ending.spent_loaders.discard(self._subject.key)
        _stop_if_endless()
        state.replayed = True
        ending.last_loader = self._subject.key
        self._started = self._started or time.monotonic()
        self._position += 1
        return detached(batches[(self._position - 1) % len(batches)])

    def _has_had_enough(self) -> bool:
        if state.plan.command == "scan-dataset":
            return self._position >= _PEEKS
        if state.world_size > 1:
            return self._position >= _BATCHES_FOR_RANKS
        out_of_time = time.monotonic() - self._started > _LOOP_SECONDS and self._position > _PEEKS
        return out_of_time or self._position >= max(len(self._subject.batches), _BATCHES_FOR_RANKS)
