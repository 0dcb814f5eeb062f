"""Record where the job's counters stand when it saves, to tell how often the real job would."""

from __future__ import annotations

import ast
import contextlib
import functools
import math
import os
import re
from collections.abc import Iterator

from ...evidence.full_size import CounterAtSave, Saving
from ...evidence.rehearsal import Periodic
from ..core import events, frames
from ..core.process import process
from ..introspect import source
from ..training.counters import counters
from . import counting, jumps, loops
from .watching import OWN

_DELETING = re.compile(r"\b(os\.remove|unlink|rmtree)$")
_kept_by_trainer: list[int | None] = []


@contextlib.contextmanager
def by_trainer(saves: int | None, limit: int | None) -> Iterator[None]:
    """While it writes one of so many checkpoints, as it was set up before it was shortened."""
    _kept_by_trainer.append(min(filter(None, (saves, limit)), default=None))
    try:
        yield
    finally:
        _kept_by_trainer.pop()


def _periods(site: str, *values: int) -> list[int]:
    tests = (t for t in jumps.known_tests() if site == (t.loop if t.driver == OWN else t.driver))
    return [t.every for t in tests if t.every and t.residue in (n % t.every for n in values)]


def _deciding_tests() -> list[Periodic]:
    """Those of the `if`s that have led to this save."""
    users = (frame for frame in frames.stack() if frame.user)
    lines = {(at.file, line) for at in users for line in source.conditions_of(at.file, at.line)}
    return [test for test in jumps.known_tests() if (test.place.file, test.place.line) in lines]


def _counters() -> dict[str, CounterAtSave]:
    of_loops, turn, product, deciding = {}, 0, 1.0, _deciding_tests()
    turns: int | None = 1
    for loop in (loop for loop in loops.active if loop.has_worked):
        site, value = loop.site.id, (loop.first or 0) + loop.position
        turn = loop.turns
        product *= min(loop.real_turns, jumps.turns_until_change(deciding, loop))
        turns = None if product == math.inf else int(product)
        of_loops[site] = CounterAtSave(value, turn, turns, _periods(site, value))
    by_hand = {
        # It may have been tested before it was moved on.
        site: CounterAtSave(c.value, turn, turns, _periods(site, c.value, c.value - c.stride))
        for site, c in counting.hand_kept.items()
    }
    return {**by_hand, **of_loops}


@functools.cache
def _deleting_lines() -> list[tuple[str, int]]:
    calls = (pair for pair in source.user_nodes() if isinstance(pair[1], ast.Call))
    return [
        (os.path.abspath(path), getattr(call, "lineno", 0))
        for path, call in calls
        if _DELETING.search(ast.unparse(getattr(call, "func", call)))
    ]


def _may_delete() -> bool:
    """What the function with the training loop does before that loop is only clearing up."""
    for loop in loops.active[:1]:
        file, line = loop.place.file, loop.place.line
        scope = source.statement_at(file, line)[0]
        return any(
            path != file or at > line or source.statement_at(path, at)[0] is not scope
            for path, at in _deleting_lines()
        )
    return False


def _note(path: str) -> None:
    if _kept_by_trainer:
        process.emit(Saving(path, counters.work, is_by_trainer=True, kept=_kept_by_trainer[-1]))
    else:
        process.emit(Saving(path, counters.work, _counters(), may_delete=_may_delete()))


def install() -> None:
    events.checkpoint_written.add(_note)
