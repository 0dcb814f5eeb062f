"""Leave a loop after a few turns, once it has been seen to load batches or run the model."""

from __future__ import annotations

import contextlib
import itertools
import os
import sys
import time
from collections import Counter
from collections.abc import Iterator
from typing import Any

from ...evidence.rehearsal import Branches, LoopEnded
from .. import blame, frames, state
from ..loaders.subject import length_of
from . import clock, doubts, growth, jumps, skipped_files
from .rewrite import SITES, Site

_WHILE = object()
# A list this short names phases or optimizers, each of which must have its turn.
_FEW = 8
_FEWEST_TURNS = 3
_SLOW_SECONDS = 10.0
# Gradients are accumulated over at most this many turns, or seconds.
LONGEST_ACCUMULATION, _ACCUMULATION_SECONDS = 256, 120.0
_STEPS_OF_AN_EPOCH = 6
# Ranks often disagree about stopping early, so quick epochs go on in the hope of seeing it.
_EPOCHS_TO_STOP_EARLY = 25

active: list[Loop] = []
# Since this rank's last collective.
recently_cut: list[str] = []
_entries: Counter[tuple[str, int]] = Counter()
_taken: set[str] = set()


def enter(site_id: str, iterable: Any = _WHILE) -> Any:
    """The rewritten code iterates over what this returns."""
    items = itertools.repeat(None) if iterable is _WHILE else iterable
    if clock.depth or site_id not in SITES or not clock.is_job():
        return items
    return _turns(Loop(SITES[site_id], items), iter(items))


def branch(site_id: str, test: Any) -> bool:
    if test:
        _taken.add(site_id)
        return True
    return False


def _turns(loop: Loop, iterator: Iterator[Any]) -> Iterator[Any]:
    active.append(loop)
    try:
        seen = clock.events
        while clock.events == seen or loop.goes_on():
            seen, loop.is_advancing = clock.events, True
            try:
                item = next(iterator)
            except StopIteration:
                break
            loop.is_advancing = False
            loop.position += 1
            if loop.position == 0:
                loop.note_first(item)
            if loop.skipped:
                if loop.length is not None and loop.position >= loop.length:
                    break
                is_pair = isinstance(item, tuple)
                item = (item[0] + loop.skipped, *item[1:]) if is_pair else item + loop.skipped
            yield item
        loop.report()
    finally:
        active.remove(loop)
        loop.close()


class Loop:
    def __init__(self, site: Site, iterable: Any) -> None:
        self.site, self._iterable = site, iterable
        # For a loop in a library, the user's call of it.
        self.place = site.place if site.place.user else frames.caller() or site.place
        self.position, self.skipped = -1, 0
        self.is_advancing = False
        # The value that its counter starts from, if it has one.
        self.first: int | None = None
        # The true number of batches, where a loader drives it.
        self.loader_length: int | None = None
        self.turns = 0
        self._played: list[int] = []
        self._entered = time.monotonic()
        # Turns from one optimizer step to the next.
        self.period = 1
        self._start = self._last = clock.read()
        self._holds_training_loop = self._holds_loop = self._was_cut = False
        self._key = ""

    def note_first(self, item: Any) -> None:
        inner = self._iterable
        inner = getattr(inner, "iterable", inner) if "tqdm" in type(inner).__name__ else inner
        if type(inner) is enumerate:
            self.first = item[0]
        elif type(inner) is itertools.count or (type(inner) is range and inner.step == 1):
            self.first = item if type(item) is int else None

    @property
    def length(self) -> int | None:
        length = length_of(self._iterable)
        return self.loader_length if length is None else length

    @property
    def is_over_epochs(self) -> bool:
        return self._holds_training_loop or (self._holds_loop and not self._done.backwards)

    @property
    def has_worked(self) -> bool:
        return any(self._done[:-1])

    @property
    def _done(self) -> clock.Reading:
        return clock.since(self._start)

    def _begin_work(self) -> None:
        # Ranks that are in step have made equally many collectives.
        entry = (self.site.id, self._start.collectives)
        _entries[entry] += 1
        self._key = f"{self.site.id}-{entry[1]}-{_entries[entry]}"
        self._began = time.monotonic()
        self._model = self._stepped_at = self._until = 0
        self._meter = growth.Meter()
        self._jumper = jumps.Jumper(self)

    @blame.our_own_work()
    def goes_on(self) -> bool:
        """After a turn in which the job did something that counts."""
        if not self._key:
            self._begin_work()
        if not self._count_turn():
            return True
        is_few = isinstance(self._iterable, (list, tuple, dict, str, type({}.items())))
        is_last = self.length is not None and self.position + 1 >= self.length
        fewest = min(_FEWEST_TURNS, state.plan.epochs, state.plan.steps)
        if (is_few and (self.length or 0) <= _FEW) or is_last or self.turns < fewest:
            return True
        verdict = _agreed(f"{self._key}-{self.turns}", self._propose)
        if verdict not in ("go", "cut"):
            self._until = self.turns + self._jumper.jump(verdict)
        if verdict != "go":
            doubts.note_shortened(self.site, sys._getframe(), not self._done.backwards)
            self._note_skip((self.length or 0) if verdict == "cut" else self.position + 1)
        if verdict == "cut":
            self._was_cut = True
            recently_cut.append(self.site.id)
        return not self._was_cut

    def _note_skip(self, next_position: int) -> None:
        if self.first is not None and self.is_over_epochs:
            skipped = range(self._played[-1] + 1, self.first + next_position)
            skip = skipped_files.Skip(self.site.id, self._entered, self._played[:], skipped)
            skipped_files.skips.append(skip)

    def _count_turn(self) -> bool:
        turn, self._last = clock.since(self._last), clock.read()
        model, clock.last_model = clock.last_model, 0
        is_another_model = model and self._model and model != self._model
        self._model = model or self._model
        if is_another_model and not (turn.batches or turn.backwards or self._holds_loop):
            return False  # the layers of one model
        self.turns += 1
        self._played.append((self.first or 0) + self.position)
        clock.steps_since_turn = 0
        self._holds_training_loop |= turn.steps >= _STEPS_OF_AN_EPOCH
        if turn.steps:
            self.period, self._stepped_at = self.turns - self._stepped_at, self.turns
        self._meter.sample()
        return True

    def _propose(self) -> str:
        done, seconds = self._done, time.monotonic() - self._began
        is_slow = seconds > _SLOW_SECONDS and self.turns >= _FEWEST_TURNS and not state.plan.patient
        wanted = state.plan.epochs if self.is_over_epochs else state.plan.steps
        if self.turns < self._until or (self.turns < wanted and not is_slow):
            return "go"
        # Leaving in the middle of an accumulation would leave the ranks' gradients unequal.
        is_accumulating = done.backwards and (clock.has_unapplied_gradients or done.steps < 2)
        has_patience = (
            self.turns < wanted + LONGEST_ACCUMULATION and seconds < _ACCUMULATION_SECONDS
        )
        if is_accumulating and has_patience and not self.is_over_epochs:
            return "go"
        if not self.is_over_epochs and self._meter.wants_more(0 if state.plan.patient else seconds):
            return "go"
        is_hopeful = self._may_stop_early and not (is_slow or state.plan.patient)
        otherwise = "go" if is_hopeful and self.turns < _EPOCHS_TO_STOP_EARLY else "cut"
        return self._jumper.propose() or otherwise

    @property
    def _may_stop_early(self) -> bool:
        is_rehearsed = state.world_size > 1 and not state.plan.side_run
        return is_rehearsed and self.is_over_epochs and self.site.early_stop is not None

    def report(self) -> None:
        if not self._key or not self.turns:
            return
        place, trained = self.place, self._done.backwards > 0
        state.emit(
            LoopEnded(place, self.turns, self.length, self._was_cut, trained, self.is_over_epochs)
        )
        if self._was_cut and not self.is_over_epochs:
            self._meter.report(place, self.site.fills, self.length)
        if not self.site.place.user:
            return
        if self._was_cut and self._may_stop_early and self.site.early_stop:
            state.emit(Branches([self.site.early_stop], [False]))
        if trained and self.site.branches and (self._was_cut or len(active) > 1):
            branches = self.site.branches
            state.emit(Branches([b.place for b in branches], [b.id in _taken for b in branches]))

    def close(self) -> None:
        # A loader's workers end when its iterator is freed, which must not wait for a collection.
        self._iterable = None
        if not self._key:
            return
        done = self._done
        is_over_loader = self.loader_length is not None
        for outer in active:
            outer._holds_loop |= self.turns > 1
            outer._holds_training_loop |= self.turns > 1 and done.steps >= (
                1 if is_over_loader else 3
            )


def _agreed(name: str, propose: Any) -> str:
    """The first rank to get here decides for all, so that none waits and none differs."""
    if state.world_size == 1:
        return str(propose())
    note = state.folder.note(f"turn-{name}")
    if not os.path.islink(note):
        with contextlib.suppress(FileExistsError):
            os.symlink(propose(), note)
    return os.readlink(note)
