"""Reach branches such as `step % 5000 == 0` and `epoch >= 50` by moving the counter.

It moves on every rank alike. The test itself is never forced: healthy code depends on what goes
with it.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from ...evidence.rehearsal import Periodic, Reached
from ...protocol.log import Reader
from ..core.process import process
from . import counting, watching
from .policy import Jump
from .rewriter import SITES
from .watching import OWN, Loop

_JUMPS_PER_LOOP = 8

# As far as any rank has told.
_known: dict[tuple[str, str, str], Periodic] = {}
_reached_anywhere: set[str] = set()
_tried: set[tuple[str, str]] = set()


@functools.cache
def _log_reader() -> Reader:
    return Reader(process.folder.evidence)


def known_tests() -> list[Periodic]:
    for record in _log_reader().read_new():
        if record.script_stage != process.stage:
            continue
        if isinstance(record, Periodic):
            _known[record.site, record.loop, record.driver] = record
        elif isinstance(record, Reached):
            _reached_anywhere.add(record.site)
    return list(_known.values())


def _moves_to(test: Periodic, loop: Loop) -> int:
    """How often its driver must move on until it turns; 0 for never."""
    known = counting.hand_kept.get(test.driver)
    if test.loop != loop.site.id or not (test.driver == OWN or (known and known.is_steady)):
        return 0
    value, stride = counting.value_of(test.driver, loop), known.stride if known else 1
    if test.every:
        return counting.moves_to_remainder(value, test.every, test.residue, stride)
    return counting.moves_to_turn("eq", value, test.residue, stride)


def moves_to_end(end: Periodic, loop: Loop) -> int:
    """Of a counter that this loop keeps by hand, whichever loop the test ends; 0 for any other."""
    known = counting.hand_kept.get(end.driver)
    if known is None or loop.site.id not in known.loops:
        return 0
    return counting.moves_to_turn("eq", known.value, end.residue, known.stride)


def _span(driver: str, loop: Loop, active: Sequence[Loop]) -> list[Loop]:
    """The loops through which a counter goes on counting, and is not started again."""
    if driver == OWN:
        return [loop]
    site, around = SITES[driver], [each for each in active if each.has_worked]
    if site.starts_at:
        around = [each for each in around if each.site.place.file == site.place.file]
        around = [
            each for each in around if site.starts_at < each.site.place.line <= site.place.line
        ]
    return around or [loop]


def turns_of(loop: Loop) -> float:
    """How many the real job would give it, as far as its length and its exits show."""
    to_ends = filter(None, (_moves_to(end, loop) for end in watching.ends.values()))
    length = math.inf if loop.length is None else loop.length
    return min([length, *(loop.position + 1 + moves for moves in to_ends)])


def turns_until_change(tests: list[Periodic], loop: Loop) -> float:
    """How many it gets before one of these tests, such as `epoch < 5`, comes out otherwise."""
    ahead = filter(None, (_moves_to(test, loop) for test in tests if not test.every))
    return loop.position + min(ahead, default=math.inf)


def _moves_left(driver: str, loop: Loop, active: Sequence[Loop]) -> float:
    span = _span(driver, loop, active)
    if span == [loop]:
        return turns_of(loop) - loop.position - 1
    known = counting.hand_kept[driver]
    wide = [e for e in watching.ends.values() if len(_span(e.driver, loop, active)) >= len(span)]
    to_ends = filter(None, (_moves_to(end, loop) for end in wide))
    return min([math.prod(map(turns_of, span)) - max(0, known.value // known.stride), *to_ends])


def _open_tests(loop: Loop, active: Sequence[Loop]) -> list[tuple[int, Periodic]]:
    """Those that the real job comes to and no rank has, each with its distance."""
    return [
        (moves, test)
        for test in known_tests()
        if test.site not in _reached_anywhere and (test.site, test.driver) not in _tried
        if (moves := _moves_to(test, loop)) and moves <= _moves_left(test.driver, loop, active)
    ]


class Jumper:
    def __init__(self, loop: Loop, active: Sequence[Loop]) -> None:
        self._loop, self._active, self._jumps = loop, active, 0

    def propose(self) -> Jump | None:
        """The nearest test that some rank has seen and none has reached."""
        if self._jumps >= _JUMPS_PER_LOOP or process.plan.stops_early:
            return None
        options = [pair for pair in _open_tests(self._loop, self._active) if self._is_next(*pair)]
        if not options:
            return None
        distance, test = min(options, key=lambda pair: (pair[0], pair[1].driver != OWN))
        return Jump(test.site, test.driver, distance)

    def _is_next(self, distance: int, test: Periodic) -> bool:
        """A threshold in a later epoch may count on what the epochs before it have set up."""
        loop, outer = self._loop, self._active[0]
        if test.every or outer is loop or distance < (loop.length or math.inf):
            return True
        epochs = distance / (loop.length or 1)
        is_any_nearer = any(m <= epochs for m, t in _open_tests(outer, self._active) if not t.every)
        # The outer loop's own tests are seen from its second turn on.
        is_last = process.plan.epochs < 2 or outer.position + 1 >= turns_of(outer)
        return is_last or (outer.turns > 0 and not is_any_nearer)

    def jump(self, target: Jump) -> int:
        """Returns the turns that it then takes to pass the test."""
        site, driver, distance = target
        loop, self._jumps = self._loop, self._jumps + 1
        _tried.add((site, driver))
        # One turn comes before the target, in which the loop may find that it is over. Whole
        # rounds of gradient accumulation are skipped, never a part of one.
        period = 1 if loop.is_over_epochs else loop.period
        run_up = 1 if loop.is_over_epochs and not loop.site.may_break else 2
        skipped = max(0, distance - run_up) // period * period
        if driver == OWN:
            loop.skip(skipped)
            return distance - skipped
        counting.skip(driver, skipped)
        return (distance - skipped) * period + 1
