"""Leave a loop after a few turns, once it has been seen to load batches or run the model."""

from __future__ import annotations

import builtins
import contextlib
import functools
import itertools
import math
import os
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from ...evidence.rehearsal import Branches, Collective, LoopEnded
from ..core import attribution, events, frames, rewriting
from ..core.process import process
from ..core.progress import progress
from ..core.registry import Registry
from ..introspect.values import length_of
from ..memory.keeping import Keeping
from ..training import growth, midway, owed_steps
from ..training.counters import Reading, counters
from . import artifacts, counting, jumps, rewriter, skipped_files, watching
from .policy import Decision, LoopPolicy, Readings
from .rewriter import SITES, Site

# Parts of the names of classes that show progress over their attribute `iterable`.
PROGRESS_BARS: Registry[str] = Registry()
_WHILE = object()
_STEPS_OF_AN_EPOCH = 6

# The running loops, outermost first.
active: list[Loop] = []
# The loops that were cut since this rank's last collective.
_recently_cut: list[str] = []
_entries: Counter[tuple[str, int]] = Counter()
_turns_when_slow: dict[str, int] = {}


def enter(site_id: str, iterable: Any = _WHILE, bound: Any = None) -> Any:
    """The rewritten code iterates over what this returns. `bound` is a number or range of turns."""
    items = itertools.repeat(None) if iterable is _WHILE else iterable
    if rewriting.is_being_compiled():
        return items
    if counters.depth or site_id not in SITES or not counters.is_job():
        return items
    return _turns(Loop(SITES[site_id], items, bound), iter(items))


def _turns(loop: Loop, iterator: Iterator[Any]) -> Iterator[Any]:
    active.append(loop)
    try:
        seen = counters.work
        while counters.work == seen or loop.goes_on():
            seen, loop.is_advancing = counters.work, True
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
        if not active:
            setattr(builtins, rewriter.WATCHING, False)
        loop.close()


class Loop:
    def __init__(self, site: Site, iterable: Any, bound: Any) -> None:
        self.site, self._iterable = site, iterable
        self._most = len(bound) if type(bound) is range else bound if type(bound) is int else None
        # For a loop in a library, the user's call of it.
        self.place = site.place if site.place.user else frames.caller() or site.place
        self.position, self.skipped = -1, 0
        self.is_advancing = False
        # The value that its counter starts from, if it has one.
        self.first: int | None = None
        # The true number of batches, where a loader drives it.
        self.loader_length: int | None = None
        self.real_share = 1.0
        self.turns = 0
        self._played: list[int] = []
        self._entered, self._began = time.monotonic(), process.now()
        # Turns from one optimizer step to the next.
        self.period = 1
        self._start = self._last = counters.read()
        self._holds_training_loop = self._holds_loop = self._was_cut = False
        self._key = ""

    def skip(self, turns: int) -> None:
        """Its counter jumps ahead, while its iterator goes on from where it is."""
        self.skipped += turns
        self.position += turns

    def note_first(self, item: Any) -> None:
        inner = self._iterable
        inner = (
            getattr(inner, "iterable", inner)
            if any(name in type(inner).__name__ for name in PROGRESS_BARS)
            else inner
        )
        if type(inner) is enumerate:
            self.first = item[0]
        elif type(inner) is itertools.count or (type(inner) is range and inner.step == 1):
            self.first = item if type(item) is int else None

    @property
    def length(self) -> int | None:
        length = length_of(self._iterable)
        return next((n for n in (length, self.loader_length, self._most) if n is not None), None)

    @property
    def real_turns(self) -> float:
        return jumps.turns_of(self) * self.real_share

    @property
    def has_no_order(self) -> bool:
        """Whether it may go in another order in another process."""
        is_set = type(self._iterable) in (set, frozenset) and len(self._iterable) > 1
        return is_set and type(next(iter(self._iterable))) is str

    @property
    def is_over_epochs(self) -> bool:
        return self._holds_training_loop or (self._holds_loop and not self._done.backwards)

    @property
    def has_worked(self) -> bool:
        return any(self._done[:-1])

    @property
    def _done(self) -> Reading:
        return counters.since(self._start)

    def _begin_work(self) -> None:
        setattr(builtins, rewriter.WATCHING, True)
        # Ranks that are in step have made equally many collectives.
        entry = (self.site.id, self._start.collectives)
        _entries[entry] += 1
        self._key = f"{self.site.id}-{entry[1]}-{_entries[entry]}"
        # With made-up values, the wait for the first batch may be most of the time.
        self._began = self._began if process.plan.shape_only else process.now()
        self._model = self._stepped_at = self._turns_after_jump = 0
        self._meter, self._keeping = growth.Meter(), Keeping(self.site.id, self.place)
        self._jumper = jumps.Jumper(self, active)

    @attribution.our_own_work()
    def goes_on(self) -> bool:
        """Whether it gets another turn. Asked after each turn in which the job did some work."""
        if not self._key:
            self._begin_work()
        if not self._count_turn():
            return True
        plan = process.plan
        policy = LoopPolicy(plan.steps, plan.epochs, plan.patient, bool(plan.shape_only))
        length = self.length
        is_listed = isinstance(self._iterable, (list, tuple, dict, str, type({}.items())))
        turns_left = None if length is None else length - self.position - 1
        if policy.is_left_alone(self.turns, turns_left, length if is_listed else None):
            return True
        self._carry_out(_agreed(f"{self._key}-{self.turns}", lambda: policy.decide(self._read())))
        return not self._was_cut

    def _carry_out(self, decision: Decision) -> None:
        if decision.action == "go":
            return
        if decision.jump is not None:
            self._turns_after_jump = self.turns + self._jumper.jump(decision.jump)
        else:
            self._was_cut = True
            _recently_cut.append(self.site.id)
            if decision.reason == "slow" and self._validates:
                _turns_when_slow[self.site.id] = self.turns
        if self._done.backwards:
            progress.note_skipped_training(is_jump=decision.jump is not None)
        artifacts.note_shortened(self.site, sys._getframe(), not self._done.backwards)
        self._note_skip((self.length or 0) if self._was_cut else self.position + 1)

    def _note_skip(self, next_position: int) -> None:
        if self.first is not None and self.is_over_epochs:
            skipped = range(self._played[-1] + 1, self.first + next_position)
            skip = skipped_files.Skip(self.site.id, self._entered, self._played[:], skipped)
            skipped_files.note_skip(skip)

    def _count_turn(self) -> bool:
        turn, self._last = counters.since(self._last), counters.read()
        model = counters.take_model()
        is_another_model = model and self._model and model != self._model
        self._model = model or self._model
        if is_another_model and not (turn.batches or turn.backwards or self._holds_loop):
            return False  # it runs through the layers of one model, and must not be cut
        self.turns += 1
        self._played.append((self.first or 0) + self.position)
        counters.note_turn()
        self._holds_training_loop |= turn.steps >= _STEPS_OF_AN_EPOCH
        if turn.steps:
            self.period, self._stepped_at = self.turns - self._stepped_at, self.turns
        self._meter.sample()
        self._keeping.sample(self.is_over_epochs)
        return True

    def _read(self) -> Readings:
        done, seconds = self._done, process.now() - self._began
        return Readings(
            self.turns,
            seconds,
            self.is_over_epochs,
            done.backwards,
            done.steps,
            counters.has_unapplied_gradients,
            self._turns_after_jump,
            self._meter.wants_more(0 if process.plan.patient else seconds),
            self._may_stop_early,
            self._jumper.propose(),
            self._keeping.wants_more(self.real_turns),
            _turns_when_slow.get(self.site.id) if self._validates else None,
            self._owes_steps,
            self.is_over_epochs and bool(done.steps) and midway.has_any_rank_saved(),
        )

    @property
    def _owes_steps(self) -> bool:
        """Only a step after a late branch is it known whether another rank has saved in it."""
        after = 1 if self.is_over_epochs else self.period
        is_after_jump = self._turns_after_jump and self.turns < self._turns_after_jump + after
        return owed_steps.is_one_due() or bool(is_after_jump and process.world_size > 1)

    @property
    def _validates(self) -> bool:
        return not (self._done.backwards or self.is_over_epochs)

    @property
    def _may_stop_early(self) -> bool:
        is_rehearsed = process.world_size > 1 and not process.plan.side_run
        return is_rehearsed and self.is_over_epochs and self.site.early_stop is not None

    def report(self) -> None:
        if not self._key or not self.turns:
            return
        place, trained = self.place, self._done.backwards > 0
        process.emit(
            LoopEnded(place, self.turns, self.length, self._was_cut, trained, self.is_over_epochs)
        )
        if self._was_cut and not self.is_over_epochs:
            self._meter.report(place, self.site.fills, self.length)
        turns = self.real_turns if self._was_cut else self.turns
        passes = math.prod(outer.real_turns for outer in active if outer is not self)
        self._keeping.report(turns, passes, trained)
        if self._was_cut and self._may_stop_early and self.site.early_stop and self.site.place.user:
            process.emit(Branches([self.site.early_stop], [False]))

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


def _agreed(name: str, decide: Callable[[], Decision]) -> Decision:
    """The first rank to get here decides for all, so that none waits and none differs."""
    if process.world_size == 1:
        return decide()
    note = process.folder.note(f"turn-{process.stage}-{name}")
    if not os.path.islink(note):
        with contextlib.suppress(FileExistsError):
            os.symlink(decide().encode(), note)
    return Decision.decode(os.readlink(note))


def _note_loops(call: Collective) -> None:
    """So that the runner can tell whether ranks fell out of step by our cutting a loop."""
    call.loops = [loop.site.id for loop in active]
    call.cut_loops, _recently_cut[:] = list(_recently_cut), []


def install() -> None:
    """Offer the functions that rewritten code calls."""

    # A compiler that traces them accepts only functions, classes and constants among the builtins.
    class Helpers:
        loop = staticmethod(enter)
        count = staticmethod(functools.partial(counting.count, active))
        modulo = staticmethod(functools.partial(watching.modulo, active))
        threshold = staticmethod(functools.partial(watching.threshold, active))

    setattr(builtins, rewriter.HELPERS, Helpers)
    setattr(builtins, rewriter.WATCHING, False)
    events.collective.add(_note_loops)
