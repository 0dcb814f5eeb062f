"""Stand between the job's loop and its real loader, and note what each epoch is like."""

from __future__ import annotations

import functools
import inspect
import math
import re
import sys
import threading
import time
from collections import Counter, deque
from collections.abc import Callable
from types import FrameType
from typing import Any

from ...evidence.rehearsal import Epoch
from ..core import attribution, frames
from ..core.process import process
from ..core.progress import progress
from ..introspect import source, values
from ..introspect.values import length_of
from ..loaders import adapters, capture, real_ranks
from ..loaders.passes import Pass
from ..loaders.tracked_loader import TrackedLoader
from ..memory.keeping import Keeping
from ..training import growth, orders, staleness
from ..training.counters import counters
from ..training.fed import fed
from . import artifacts, dealing, jumps, library_loops, loops, producers

_COMPARED_BATCHES = 2
_REPORTED_CALLS = 3
# A thread may fetch this many batches before the job has trained on the first.
_FETCHED_AHEAD = 64
_NOT_TO_ITS_END = re.compile(r"\b(cycle|zip|islice|chain)\(")

_passes: Counter[str] = Counter()
_fetching = threading.local()


class Feed:
    def __init__(self, tracked: TrackedLoader, loader: Any, start: Callable[[], Any]) -> None:
        loader = adapters.view_of(loader)
        self._tracked, self._loader = tracked, loader
        _passes[tracked.key] += 1
        sampler = "" if tracked.split_later else orders.taker_of_epochs(loader)[0]
        self._epoch = Epoch(
            tracked.key, _passes[tracked.key], 0, sampler, False, False, None, False
        )
        self._epoch.began = time.monotonic()
        # Of the batches that the loader has drawn and not yet delivered.
        self.indexes: deque[Any] = deque()
        self._first_batches: list[int] = []
        self._pass, self._calls = Pass(tracked.key, self, adapters.of(loader).is_grad_enabled()), 0
        self._outer_loops = len(loops.active)
        # An endless generator starts the next epoch at once, so ending a pass early is harmless.
        self._is_cycled = _is_in_endless_generator(sys._getframe())
        self._is_evaluation = any(
            frame.function in library_loops.EVALUATION_FUNCTIONS and not frame.user
            for frame in frames.stack()
        )
        self._start = counters.read()
        self._keeping: Keeping | None = None
        staleness.note_epoch(tracked.key, loader)
        self._iterator = self._fetch(start)

    def __iter__(self) -> Feed:
        return self

    def __len__(self) -> int:
        return len(self._loader)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_iterator"), name)

    def _fetch(self, call: Callable[[], Any]) -> Any:
        outer, _fetching.feed = getattr(_fetching, "feed", None), self
        try:
            return counters.fetch(call)
        finally:
            _fetching.feed = outer

    def __next__(self) -> Any:
        self._calls, self._pass.has_ended = self._calls + 1, True  # unless a batch comes
        is_ahead = process.is_in_background() and not self._epoch.trained
        if self._calls <= (_FETCHED_AHEAD if is_ahead else _REPORTED_CALLS):
            self._report()
        is_due = self._calls > max(_REPORTED_CALLS, process.plan.steps // 2)
        is_early_pass = self._epoch.number < process.plan.epochs
        is_turned = is_due and is_early_pass and (self._is_cycled or _is_restarted_by_hand())
        is_growing = self._measure_memory()
        if is_due and self._is_evaluation and not is_growing:
            artifacts.note_cut(is_evaluation=True)
            raise StopIteration
        if is_turned:
            progress.note_skipped_training()
            raise StopIteration
        batch = self._fetch(lambda: next(self._iterator))
        self._pass.has_ended = False
        batch, dealt = dealing.batch_for(self._tracked, self._calls, self._epoch.number) or (
            batch,
            None,
        )
        self._pass.note_batch(batch, self._turns_to_come)
        self._note_samples(batch, dealt)
        progress.note_batch(self._tracked.key)
        (counters if counters.is_job() else producers).note_batch()
        if self._loader.num_workers:
            growth.note_delivered(adapters.of(self._loader).descriptor_holders(batch))
        return batch

    @attribution.our_own_work()
    def _note_samples(self, batch: Any, dealt: list[Any] | None) -> None:
        is_stream = self._tracked.facts is not None and self._tracked.facts.stream
        indexes = self.indexes.popleft() if self.indexes else None
        if indexes is None and not is_stream:  # not every framework shows its indexes
            self._epoch.epoch_sampler = ""
        indexes, length = None if is_stream else indexes, length_of(self._loader)
        digest = fed.note_batch(self._tracked.key, self._calls, length, indexes, batch, dealt)
        if len(self._first_batches) < _COMPARED_BATCHES:
            self._first_batches.append(digest)

    @functools.cached_property
    def _real_share(self) -> float:
        """Of the batches that this rank has here, where the real job splits them among more."""
        real, here = real_ranks.batches(self._loader), length_of(self._loader)
        if self._tracked.split_later:
            return process.world_size / process.real_world_size
        return real[0] / here if real and here else 1.0

    def _measure_memory(self) -> bool:
        """For a trainer's loop, which is not rewritten. True while more batches would tell more."""
        if loops.active[self._outer_loops :] or not counters.is_job():
            return False
        if self._keeping is None:
            is_trainers = not any(loop.is_advancing for loop in loops.active)
            self._keeping = Keeping(self._tracked.key, frames.caller()) if is_trainers else None
            return False
        self._keeping.sample()
        turns = (length_of(self._loader) or math.inf) * self._real_share
        self._keeping.report(turns, 1, counters.since(self._start).backwards > 0)
        return self._keeping.wants_more(turns)

    def _turns_to_come(self) -> float | None:
        # A generator starts its pass only when the job's loop asks it for a batch.
        around = loops.active[self._outer_loops :] or loops.active[-1:]
        turns = math.prod(map(jumps.turns_of, around))
        has_other_exit = turns == math.inf and any(loop.site.may_break for loop in around)
        return None if has_other_exit or not around else turns

    def _report(self) -> None:
        epoch, loop = self._epoch, next((x for x in loops.active[-1:] if x.is_advancing), None)
        if self._calls == 1:
            self._start = counters.read()
            if loop and not self._is_cycled and not _NOT_TO_ITS_END.search(loop.site.text):
                loop.loader_length, loop.real_share = length_of(self._loader), self._real_share
                epoch.loop, epoch.loop_may_break = loop.place, loop.site.may_break
            return
        done = counters.since(self._start)
        epoch.trained, epoch.has_collectives = done.backwards > 0, done.collectives > 0
        epoch.order, epoch.ran_model = values.digest(self._first_batches), done.forwards > 0
        process.emit(epoch)
        orders.note(epoch, self._loader)


def _is_restarted_by_hand() -> bool:
    """Whether the job answers StopIteration with a new iterator, so that a pass may end early."""
    place = frames.caller()
    return place is not None and source.starts_anew_at_the_end(place.file, place.line)


def _is_in_endless_generator(frame: FrameType | None) -> bool:
    while frame is not None:
        code = frame.f_code
        if code.co_flags & inspect.CO_GENERATOR and frames.is_user_file(code.co_filename):
            return source.is_in_endless_loop(code.co_filename, frame.f_lineno)
        frame = frame.f_back
    return False


def note_indexes(indexes: Any, is_batch: bool) -> Any:
    """A loader has drawn these from its sampler. Returns what it is to load in their place."""
    feed = getattr(_fetching, "feed", None)
    if feed is None or process.is_loading_in_this_thread():
        return indexes
    if process.plan.max_batch and is_batch and isinstance(indexes, list):
        indexes = indexes[: process.plan.max_batch]
    feed.indexes.append(values.plain_index(indexes))
    return indexes


def install() -> None:
    capture.FEEDS.add(Feed)
    dealing.install()
    orders.install()
