"""Follow the job's passes over its loaders, to see which of them it trains on."""

from __future__ import annotations

import contextlib
import gc
import itertools
import math
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from types import GeneratorType
from typing import Any

from ...evidence.rehearsal import Cycled, TrainedOn
from ..core import attribution, events, frames
from ..core.process import process
from ..introspect import source, values

_PEEKS = 3
# Batches are remembered, and backward passes looked at, only this many times.
_REMEMBERED, _LOOKS, _PASSES = 16, 3, 200
_FIELDS, _WRAPPERS = 8, 3

_ticks = itertools.count(1)
_passes: list[Pass] = []
_looks: list[int] = []
_begun: Counter[str] = Counter()
# When the latest optimizer was built. A batch that was taken before is none for training.
_set_up = [0]


class Pass:
    """One iterator of the job's over a loader."""

    def __init__(self, loader: str, iterator: Any, has_gradients: bool) -> None:
        self.loader, self._iterator = loader, weakref.ref(iterator)
        self.has_gradients = has_gradients
        self.began = self.last_taken = next(_ticks)
        self.taken, self.has_ended, self.is_in_loop = 0, False, False
        # By the size and digest of a field: the one batch that has it, or None if several do.
        self.batch_with: dict[tuple[int, int], int | None] = {}
        self._first_fields: list[weakref.ref[Any]] = []
        self._place = frames.caller()
        _begun[str(self._place)] += 1
        self._number, self._is_cycled = _begun[str(self._place)], False
        if len(_looks) < _LOOKS and len(_passes) < _PASSES:
            _passes.append(self)

    @property
    def is_open(self) -> bool:
        return not self.has_ended and self._iterator() is not None

    @property
    def is_thinned_out(self) -> bool:
        """Whether the job has stored some of its batches, and let others go."""
        kept = sum(field() is not None for field in self._first_fields[:-1])
        return 0 < kept < len(self._first_fields) - 1

    @attribution.our_own_work()
    def note_batch(self, batch: Any, to_come: Callable[[], float | None] = lambda: None) -> None:
        """`to_come` says how many batches the loops around this call will take, if it knows."""
        # Finding a cycle means looking through all objects, which is too slow for every pass.
        if not self.taken and self._number <= 2:
            self._is_cycled = _is_in_a_cycle(self._iterator())
        if self._is_cycled and self.taken <= _PEEKS:  # a loop's exits show after some turns
            turns = to_come()
            known = int(turns) if turns is not None and turns < math.inf else None
            process.emit(Cycled(self.loader, self._place, self._number, known, turns == math.inf))
        if self.taken < _REMEMBERED and not _looks:
            self._remember(batch)
        if self.taken < _PEEKS and len(_looks) < _LOOKS:
            self.is_in_loop |= any(
                source.is_in_loop(f.file, f.line) for f in frames.stack() if f.user
            )
        self.taken, self.last_taken = self.taken + 1, next(_ticks)

    def _remember(self, batch: Any) -> None:
        with contextlib.suppress(Exception):  # not every array can be read
            leaves = (leaf for _, leaf in values.leaves(batch, limit=_FIELDS))
            fields = list(filter(values.is_array, leaves))[:_FIELDS]
            self._first_fields += map(weakref.ref, fields[:1])
            for mark in set(map(_mark_of, fields)):
                self.batch_with[mark] = None if mark in self.batch_with else self.taken


def _is_in_a_cycle(iterator: Any) -> bool:
    """Directly, behind `enumerate` and its like, or behind a generator that is taking from it."""
    held: list[Any] = [value for value in gc.get_objects() if type(value) is itertools.cycle]
    for _ in range(_WRAPPERS):
        held = [value for value in gc.get_referents(*held) if hasattr(type(value), "__next__")]
        if any(v is iterator or (type(v) is GeneratorType and v.gi_running) for v in held):
            return True
    return False


def _mark_of(array: Any) -> tuple[int, int]:
    return values.byte_size(array), values.digest(array)


def _in_hand(sizes: set[int]) -> Iterator[set[tuple[int, int]]]:
    """For each of the job's variables that may be a batch or a field: the marks of its arrays."""
    for frame in frames.running_user_frames():
        for value in frames.variables(frame).values():
            fields = list(value.values()) if type(value) is dict else value
            is_batch = type(fields) in (list, tuple) and len(fields) <= _FIELDS
            arrays = filter(values.is_array, fields if is_batch else [value])
            with contextlib.suppress(Exception):
                yield {_mark_of(array) for array in arrays if values.byte_size(array) in sizes}


def _stored(ended: list[Pass]) -> dict[str, int]:
    variables = list(_in_hand({size for each in ended for size, _ in each.batch_with}))
    found = {}
    for each in ended:
        held = [{each.batch_with.get(mark) for mark in marks} - {None} for marks in variables]
        # One that holds several is the store. A loop's variable keeps its last batch afterwards.
        numbers = {min(n or 0 for n in one) for one in held if len(one) == 1} - {each.taken - 1}
        if numbers:
            found[each.loader] = min(numbers)
    return found


def note_optimizer() -> None:
    _set_up[0] = next(_ticks)


@attribution.our_own_work()
def note_backward() -> None:
    if len(_looks) >= _LOOKS or not _passes:
        return
    taking = [each for each in _passes if each.taken and not each.has_ended]
    drawn = [each for each in taking if each.is_open and each.last_taken > _set_up[0]]
    # A trainer may leave the iterator of its first, short validation open.
    drawn = [each for each in drawn if each.has_gradients] or drawn
    if any(each.is_in_loop for each in drawn):
        drawn = [each for each in drawn if each.is_in_loop or each.taken > _PEEKS]
    # As with `next(iter(other_loader))` in each step.
    ended = [each for each in _passes if each.has_ended]
    since = max(
        [_set_up[0], *_looks[-1:], *(p.began for p in drawn), *(p.last_taken for p in ended)]
    )
    drawn += [each for each in taking if not each.is_open and each.last_taken > since]
    used = {each.loader for each in drawn}
    others = {each.loader for each in _passes if each.has_ended or each.taken > _PEEKS}
    peeked = {each.loader for each in taking if used or not each.is_open} - used - others
    stored = {} if used or _looks else _stored(ended)
    _looks.append(next(_ticks))
    thinned = {each.loader for each in ended if each.is_thinned_out}
    process.emit(TrainedOn(sorted(used), stored, sorted(peeked), sorted(thinned)))


def install() -> None:
    events.after_backward.add(note_backward)
