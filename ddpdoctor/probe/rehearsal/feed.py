"""Stand between the job's loop and its real loader, and note what each epoch is like."""

from __future__ import annotations

import inspect
import re
import sys
import threading
from collections import Counter
from collections.abc import Callable
from types import FrameType
from typing import Any

from ...evidence.rehearsal import Epoch
from .. import adapters, ending, frames, source, state, values
from ..hooks import when_imported, wrap
from ..loaders import capture
from ..loaders.subject import Subject, length_of, samplers
from . import clock, doubts, growth, loops, producers, staleness

_COMPARED_BATCHES = 2
_REPORTED_CALLS = 3
# A thread may fetch this many batches before the job has trained on the first.
_FETCHED_AHEAD = 64
_NOT_TO_ITS_END = re.compile(r"\b(cycle|zip|islice|chain)\(")

_passes: Counter[str] = Counter()
_fetching = threading.local()


class Feed:
    def __init__(self, subject: Subject, loader: Any, start: Callable[[], Any]) -> None:
        loader = adapters.view_of(loader)
        self._subject, self._loader = subject, loader
        _passes[subject.key] += 1
        sampler = "" if subject.split_later else _way_to_set_epoch(loader)
        self._epoch = Epoch(
            subject.key, _passes[subject.key], 0, sampler, False, False, None, False
        )
        self.indexes: list[Any] = []
        self._calls = 0
        # Such a generator starts another epoch at once, and the job's loop notices nothing.
        self._is_cycled = _is_in_endless_generator(sys._getframe())
        # transformers has no setting for the length of an evaluation.
        self._is_evaluation = any(
            frame.function == "evaluation_loop" and not frame.user for frame in frames.stack()
        )
        self._start = clock.read()
        staleness.note_epoch(subject.key, loader)
        self._iterator = self._fetch(start)

    def __iter__(self) -> Feed:
        return self

    def __len__(self) -> int:
        return len(self._loader)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_iterator"), name)

    def _fetch(self, call: Callable[[], Any]) -> Any:
        outer, _fetching.feed = getattr(_fetching, "feed", None), self
        # What another thread fetches must not reach the clock: ranks would count by chance.
        is_job = clock.is_job()
        if is_job:
            clock.depth += 1
        try:
            return call()
        finally:
            if is_job:
                clock.depth -= 1
            _fetching.feed = outer

    def __next__(self) -> Any:
        self._calls += 1
        is_ahead = state.is_in_background() and not self._epoch.trained
        if self._calls <= (_FETCHED_AHEAD if is_ahead else _REPORTED_CALLS):
            self._report()
        is_due = self._calls > max(_REPORTED_CALLS, state.plan.steps // 2)
        is_early_pass = self._epoch.number < state.plan.epochs
        is_turned = is_due and is_early_pass and (self._is_cycled or _is_restarted_by_hand())
        if is_due and self._is_evaluation:
            doubts.note_cut(is_evaluation=True)
            raise StopIteration
        if is_turned:
            raise StopIteration
        batch = self._fetch(lambda: next(self._iterator))
        ending.last_loader = self._subject.key
        (clock if clock.is_job() else producers).note_batch()
        if self._loader.num_workers and adapters.of(self._loader).shares_by_descriptor():
            growth.note_batch(batch)
        return batch

    def _report(self) -> None:
        epoch, loop = self._epoch, next((x for x in loops.active[-1:] if x.is_advancing), None)
        if self._calls == 1:
            self._start = clock.read()
            if loop and not self._is_cycled and not _NOT_TO_ITS_END.search(loop.site.text):
                loop.loader_length = length_of(self._loader)
                epoch.loop, epoch.loop_may_break = loop.place, loop.site.may_break
            return
        done = clock.since(self._start)
        epoch.trained, epoch.has_collectives = done.backwards > 0, done.collectives > 0
        epoch.order = values.digest(self.indexes[: self._calls - 1])
        if not self.indexes:  # only torch's loaders show theirs
            epoch.epoch_sampler = ""
        state.emit(epoch)


def _way_to_set_epoch(loader: Any) -> str:
    for depth, sampler in enumerate(samplers(loader)):
        if hasattr(sampler, "set_epoch"):
            is_own = sampler is getattr(loader, "sampler", None)
            return "sampler" if is_own else "batch_sampler" + ".sampler" * depth
    return ""


def _is_restarted_by_hand() -> bool:
    """A job that counts steps and not epochs would otherwise never leave its first."""
    place = frames.caller()
    return place is not None and source.starts_anew_at_the_end(place.file, place.line)


def _is_in_endless_generator(frame: FrameType | None) -> bool:
    while frame is not None:
        code = frame.f_code
        if code.co_flags & inspect.CO_GENERATOR and frames.is_user_file(code.co_filename):
            return source.is_in_endless_loop(code.co_filename, frame.f_lineno)
        frame = frame.f_back
    return False


def _next_index(real: Callable[[Any], Any], iterator: Any) -> Any:
    indexes = real(iterator)
    feed = getattr(_fetching, "feed", None)
    if feed is None or state.is_loading_in_this_thread():
        return indexes
    if len(feed.indexes) < _COMPARED_BATCHES:
        feed.indexes.append(values.plain_index(indexes))
    is_capped = state.plan.max_batch and iterator._auto_collation and isinstance(indexes, list)
    return indexes[: state.plan.max_batch] if is_capped else indexes


def _patch(dataloader: Any) -> None:
    wrap(dataloader._BaseDataLoaderIter, "_next_index", _next_index)


def install() -> None:
    capture.feed = Feed
    when_imported("torch.utils.data.dataloader", _patch)
