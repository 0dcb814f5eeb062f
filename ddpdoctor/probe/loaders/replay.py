"""Feed the job's own loop with batches that a trial delivered, and cut the loop short.

The job so gets to its first step, and builds its other loaders, even where its own workers would
hang or die. A crash that follows is confirmed in another attempt, with the real loader.
"""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable
from typing import Any

from ..core import frames
from ..core.process import process
from ..core.progress import progress
from ..core.registry import Event
from ..introspect import source
from ..lifecycle import stopping
from . import adapters
from .passes import Pass
from .tracked_loader import TrackedLoader

# Ranks must leave a loop at the same step, so they count; a single process may watch the clock.
_BATCHES_FOR_RANKS = 8
_LOOP_SECONDS = 3.0
# When a script that never trains has shown nothing new for this long, it is stopped.
_ENDLESS_SECONDS = 8.0
_ENDLESS_BATCHES = 3000
_PEEKS = 3

# A scan's. Gets a loader and its batch, and answers with what the job is given.
SERVERS: Event[Callable[[TrackedLoader, Any], Any]] = Event()
# Gets a loader and the number of batches in this pass so far, and may want the pass to go on.
PROLONGERS: Event[Callable[[TrackedLoader, int], bool]] = Event()


def detached(batch: Any) -> Any:
    """A copy that holds no shared memory or descriptor."""
    try:
        return copy.deepcopy(batch)
    except Exception:
        return batch


class _SinceNewLoader:
    """The batches that were served since the script last built a loader."""

    def __init__(self) -> None:
        self.served, self._looping_since = 0, 0.0

    def is_endless_after_next(self) -> bool:
        self.served += 1
        if self.served <= _PEEKS:
            self._looping_since = process.now()
        is_long = process.now() - self._looping_since > _ENDLESS_SECONDS
        return self.served > _ENDLESS_BATCHES or (self.served > 2 * _PEEKS and is_long)


_since_new_loader = _SinceNewLoader()


def note_new_loader() -> None:
    _since_new_loader.served = 0


def _would_crash_at_the_end() -> bool:
    """As `for _ in range(100): next(batches)` does, also with generators in between."""
    running = frames.running_user_frames()
    takers = [frame for frame in running if not frame.f_code.co_flags & inspect.CO_GENERATOR]
    if not takers or not source.demands_next(takers[0].f_code.co_filename, takers[0].f_lineno):
        return False
    return not any(source.is_in_try(frame.f_code.co_filename, frame.f_lineno) for frame in running)


class Replay:
    def __init__(self, tracked: TrackedLoader) -> None:
        self._tracked, has_gradients = tracked, adapters.of(tracked.loader).is_grad_enabled()
        self._pass, self._position = Pass(tracked.key, self, has_gradients), 0
        self._started = 0.0
        self._length = len(tracked.batches) if tracked.batches_are_epoch else tracked.epoch_length
        # A sampler with no end belongs to a loop that counts its own steps.
        self._is_endless = self._length is None and tracked.index_batches is not None

    def __iter__(self) -> Replay:
        return self

    def __len__(self) -> int:
        return len(self._tracked.loader)

    def __next__(self) -> Any:
        batches = self._tracked.batches
        progress.spent_loaders.add(self._tracked.key)
        self._pass.has_ended = True
        goes_on = bool(batches) and PROLONGERS.ask(self._tracked, self._position)
        is_at_end = self._length is not None and self._position >= self._length
        if is_at_end and not (goes_on and progress.is_past_finish):
            raise StopIteration
        may_be_cut = self._position and not (self._is_endless or goes_on)
        if may_be_cut and self._has_had_enough() and not _would_crash_at_the_end():
            progress.note_cut()
            raise StopIteration
        progress.spent_loaders.discard(self._tracked.key)
        self._pass.has_ended = False
        if not progress.is_past_finish and _since_new_loader.is_endless_after_next():
            stopping.stop("endless")
        progress.note_batch(self._tracked.key, is_replayed=True)
        self._started = self._started if self._position else process.now()
        self._position += 1
        batch = detached(batches[(self._position - 1) % len(batches)])
        self._pass.note_batch(batch)
        served = SERVERS.ask(self._tracked, batch)
        return batch if served is None else served

    def _has_had_enough(self) -> bool:
        if process.plan.command == "scan-dataset":
            return self._position >= _PEEKS
        if process.world_size > 1:
            return self._position >= _BATCHES_FOR_RANKS
        out_of_time = process.now() - self._started > _LOOP_SECONDS and self._position > _PEEKS
        return out_of_time or self._position >= max(len(self._tracked.batches), _BATCHES_FOR_RANKS)
