"""Reach branches such as `step % 5000 == 0` and `epoch >= 50` by moving the counter.

It moves on every rank alike. The test itself is never forced: healthy code depends on what goes
with it.
"""

from __future__ import annotations

import functools
import math
import operator
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

from ...evidence.rehearsal import Periodic, Reached
from ...protocol.log import Reader
from ..core.process import process
from ..training.counters import counters
from .policy import Jump
from .rewriter import SITES, Site

_JUMPS_PER_LOOP = 8
# A test that is made this often and follows no counter is in some inner loop, and is left alone.
_MOST_LOOKS = 5000
_OWN = "loop"  # as a driver: the loop's own variable, as opposed to a hand-kept counter

# Hand-kept counters: the value of each, when it last moved, and how far it is to jump.
_hand_kept: dict[str, int] = {}
_moved_at: dict[str, int] = {}
_pending: dict[str, int] = {}
# By test and driver: the driver's last value, and the value at which the test would hold.
_seen: dict[tuple[str, str, str], tuple[int, int]] = {}
_announced: set[tuple[Any, ...]] = set()
_reached: set[str] = set()
_looks: Counter[str] = Counter()
_tried: set[str] = set()
_known: dict[tuple[str, str, str], Periodic] = {}


class Loop(Protocol):
    """What is needed here of a running loop."""

    site: Site
    first: int | None
    position: int
    period: int

    @property
    def length(self) -> int | None: ...

    @property
    def has_worked(self) -> bool: ...

    @property
    def is_over_epochs(self) -> bool: ...

    def skip(self, turns: int) -> None: ...


def count(site_id: str, value: Any) -> int:
    """What the rewritten `counter += 1` adds: 1, or more to make a jump."""
    if type(value) is not int or counters.depth or not counters.is_job():
        return 1
    step = 1 + _pending.pop(site_id, 0)
    # A counter that moves twice with no work in between is not counting steps.
    if _moved_at.get(site_id) == counters.work:
        _hand_kept.pop(site_id, None)
    else:
        _hand_kept[site_id] = value + step
    _moved_at[site_id] = counters.work
    return step


def modulo(active: Sequence[Loop], site_id: str, left: Any, every: Any, remainder: Any) -> Any:
    result = left % every
    is_numeric = type(left) is type(every) is type(remainder) is int and every > 1
    if is_numeric and (working := _loops_to_look_at(active, site_id)):
        # At step 0 the test often holds while its branch is skipped.
        if result == remainder and left > 1:
            _note_reached(site_id, left)
        else:
            _find_driver(site_id, working, remainder - left, every)
    return result


def threshold(active: Sequence[Loop], site_id: str, order: str, left: Any, right: Any) -> Any:
    is_numeric = type(left) is int and type(right) in (int, float) and 1 < right < math.inf
    if is_numeric and (working := _loops_to_look_at(active, site_id)):
        first = math.floor(right) + 1 if order in ("gt", "le") else math.ceil(right)
        if left < first:
            _find_driver(site_id, working, first - left, 0)
        elif (left == first or order != "eq") and any(site_id == key[0] for key in _announced):
            _note_reached(site_id, first)
    return getattr(operator, order)(left, right)


def _loops_to_look_at(active: Sequence[Loop], site_id: str) -> list[Loop]:
    if (
        counters.depth
        or site_id in _reached
        or _looks[site_id] > _MOST_LOOKS
        or not counters.is_job()
    ):
        return []

    working = [loop for loop in active if loop.has_worked]
    _looks[site_id] += bool(working)
    return working


def _note_reached(site_id: str, at: int) -> None:
    _reached.add(site_id)
    process.emit(Reached(site_id, SITES[site_id].place, at, SITES[site_id].text))


def _find_driver(site_id: str, working: list[Loop], to_go: int, every: int) -> None:
    """The counter that the test's left side moves with. `every` is 0 for a threshold."""
    site, drivers = SITES[site_id], list(_drivers(working))
    named = [d for d in drivers if any(_mentions(site.text, name) for name in d[3])]
    for loop, driver, value, names in named or drivers:
        key = (site_id, loop.site.id, driver)
        earlier, _seen[key] = _seen.get(key), (value, value + to_go)
        moves_along = earlier and earlier[0] != value and earlier[1] == value + to_go
        # A test at the top of an epoch is seen only once before that loop would be left.
        is_own_variable = driver == _OWN and names == [site.text.removesuffix(" + 1")]
        residue = (value + to_go) % every if every else value + to_go
        if (moves_along or is_own_variable) and (*key, residue) not in _announced:
            _announced.add((*key, residue))
            process.emit(Periodic(site_id, site.place, every, loop.site.id, driver, residue))


def _mentions(text: str, name: str) -> bool:
    return bool(re.search(rf"(?<![\w.]){re.escape(name)}\b", text))


def _drivers(loops: list[Loop]) -> Iterator[tuple[Loop, str, int, list[str]]]:
    for loop in loops:
        if loop.first is not None:
            yield loop, _OWN, loop.first + loop.position, loop.site.variables
    for site_id, value in _hand_kept.items():
        yield loops[-1], site_id, value, [SITES[site_id].text]


@functools.cache
def _log_reader() -> Reader:
    return Reader(process.folder.evidence)


class Jumper:
    def __init__(self, loop: Loop, active: Sequence[Loop]) -> None:
        self._loop, self._active, self._jumps = loop, active, 0

    def propose(self) -> Jump | None:
        """The nearest test that some rank has seen and none has reached."""
        if self._jumps >= _JUMPS_PER_LOOP or process.plan.side_run:
            return None
        for record in _log_reader().read_new():
            if isinstance(record, Periodic):
                _known[record.site, record.loop, record.driver] = record
            elif isinstance(record, Reached):
                _tried.add(record.site)
        options = [
            (distance, test.driver != _OWN, test)
            for test in _known.values()
            if test.loop == self._loop.site.id and test.site not in _tried
            if (distance := self._distance(test))
        ]
        if not options:
            return None
        distance, _, test = min(options, key=lambda option: option[:2])
        return Jump(test.site, test.driver, distance)

    def _distance(self, test: Periodic) -> int:
        """How often the driver must move on; 0 if the real job never gets that far."""

        loop = self._loop
        if test.driver == _OWN:
            value = (loop.first or 0) + loop.position
            left = math.inf if loop.length is None else loop.length - loop.position - 1
        else:
            value = _hand_kept.get(test.driver, -1)
            lengths = [other.length for other in self._active if other.has_worked]
            left = math.inf if None in lengths else math.prod(filter(None, lengths)) - value
        distance = test.residue - value
        distance = (distance - 1) % test.every + 1 if test.every else distance
        return distance if 0 < distance <= left and value >= 0 else 0

    def jump(self, target: Jump) -> int:
        """Returns the turns that it then takes to pass the test."""
        site, driver, distance = target
        loop, self._jumps = self._loop, self._jumps + 1
        _tried.add(site)
        # One turn comes before the target, in which the loop may find that it is over. Whole
        # rounds of gradient accumulation are skipped, never a part of one.
        period = 1 if loop.is_over_epochs else loop.period
        run_up = 1 if loop.is_over_epochs and not loop.site.may_break else 2
        skipped = max(0, distance - run_up) // period * period
        if driver == _OWN:
            loop.skip(skipped)
            return distance - skipped
        _pending[driver] = skipped
        return (distance - skipped) * period + 1
