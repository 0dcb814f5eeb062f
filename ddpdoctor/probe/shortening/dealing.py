"""In a rehearsal: look through the data, and bring its extreme batches into the first steps.

They are batches that the job's own sampler has drawn. A rank that has found one is alone in
getting it, while each other rank gets what its own sampler drew for that same step.
"""

from __future__ import annotations

import contextlib
import json
import os
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from ...evidence.extremes import Dealt, DealtEnded
from ...evidence.job import NotExamined
from ...evidence.units import counted
from ..core.process import process
from ..introspect import values
from ..loaders import adapters, capture, sampling
from ..loaders.describing import is_read_to_its_end
from ..loaders.tracked_loader import TrackedLoader
from ..scan import batches, extremes
from ..scan.assignment import Assignment
from ..scan.range_sweep import RangeSweep
from ..training.counters import counters

# The first two show the job's own order, and an ordinary batch follows each that is dealt.
_FIRST_TURN, _EVERY = 3, 2
_MOST_LOADERS = 4


@dataclass
class _Hand:
    job: Assignment
    drawn: list[list[Any]]
    is_shared: bool
    # By the number of a batch in the epoch: why this rank wants it.
    wanted: dict[int, Dealt] = field(default_factory=dict)
    # By turn: the numbers of dealt batches that the job is not done with.
    in_use: dict[int, int] = field(default_factory=dict)
    forwards_before: int = 0


_hands: dict[str, _Hand] = {}


def _look(tracked: TrackedLoader) -> None:
    facts, plan, loader = tracked.facts, process.plan, tracked.loader
    if facts is None or facts.stream or plan.max_batch or len(_hands) >= _MOST_LOADERS:
        return
    if tracked.key in _hands or not adapters.of(loader).can_be_followed:
        return
    if tracked.drawn is None and plan.side_run:
        sampling.walk(tracked, facts)
    drawn = [batch if loader._auto_collation else [batch] for batch in tracked.drawn or ()]
    keys = [key for batch in drawn for key in batch]
    is_shared = process.world_size > 1 and not (facts.without_grad or plan.makes_up_peers)
    hand = _hands[tracked.key] = _Hand(
        Assignment(loader, facts, keys, mixes=False, purpose="look"), drawn, is_shared
    )
    if len(drawn) > _FIRST_TURN:
        _want_last_batch(hand, tracked)
        _want_extremes(hand)
    if is_shared:
        os.symlink(json.dumps(list(hand.wanted)), _note(tracked.key, process.rank))


def _note(loader: str, rank: int) -> str:
    return process.folder.note(f"wanted-{loader}-{rank}")


def _want_last_batch(hand: _Hand, tracked: TrackedLoader) -> None:
    """Only if the real job's ranks have one like it."""
    is_real = process.world_size == process.real_world_size and not process.plan.side_run
    is_whole = len(hand.drawn) == tracked.epoch_length
    is_met = is_real and is_whole and is_read_to_its_end(hand.job.facts)
    if is_met and process.plan.deals_last and len(hand.drawn[-1]) == 1 < len(hand.drawn[0]):
        text = "the epoch's last batch, of 1"
        hand.wanted[len(hand.drawn) - 1] = Dealt(tracked.key, 0, "last", text, [])


def _want_extremes(hand: _Hand) -> None:
    job = hand.job
    with batches.scanning(job):
        sweep = RangeSweep(job, "", len(job.keys), None)
        sweep.run()
    numbers = [number for number, batch in enumerate(hand.drawn) for _ in batch]
    bad = sweep.unusable()
    spoilt = {numbers[position] for position in bad}
    if len(hand.drawn[-1]) < (job.facts.batch_size or 0):
        spoilt.add(numbers[-1])  # no step of the job's follows a short batch
    if bad:
        what = (
            f"{counted(len(bad), 'sample')} of {job.facts.name} that failed in a look at its data"
        )
        process.emit(NotExamined(what, "scan-dataset says why", is_for_scan=True))
    for pick in extremes.picks(job, sweep.results, bad):
        shares = Counter(numbers[p] for p in pick.positions if numbers[p] not in spoilt)
        for number, _ in shares.most_common(1):
            samples = [sweep.sample_at(p, []) for p in pick.positions if numbers[p] == number]
            hand.wanted.setdefault(
                number, Dealt(job.facts.key, 0, pick.extreme, pick.text, samples)
            )


def _of_all_ranks(hand: _Hand) -> list[int]:
    """The ranks' wishes in turn, and the same on each. Empty until all have looked."""
    if not hand.is_shared:
        return list(hand.wanted)
    with contextlib.suppress(OSError):
        notes = (_note(hand.job.facts.key, rank) for rank in range(process.world_size))
        wishes = [json.loads(os.readlink(note)) for note in notes]
        ranked = sorted((place, number) for own in wishes for place, number in enumerate(own))
        return list(dict.fromkeys(number for _, number in ranked))
    return []


def _note_done(hand: _Hand, turn: int) -> None:
    """A trainer or a wrapper fetches ahead, so a batch also needs its turn in the model."""
    passes = counters.forwards - hand.forwards_before
    for dealt_at in [n for n in hand.in_use if n < turn and n <= passes]:
        process.emit(DealtEnded(hand.in_use.pop(dealt_at), "passed"))


def batch_for(tracked: TrackedLoader, turn: int, epoch: int) -> tuple[Any, list[Any]] | None:
    """What the job is to get at this turn, in the place of its own batch; and its indexes."""
    hand, (slot, rest) = _hands.get(tracked.key), divmod(turn - _FIRST_TURN, _EVERY)
    if hand is not None:
        hand.forwards_before = counters.forwards if turn == 1 else hand.forwards_before
        _note_done(hand, turn)
    if hand is None or slot < 0 or rest or epoch > 1 or process.is_in_background():
        return None
    wishes = _of_all_ranks(hand)
    if slot >= len(wishes) or wishes[slot] >= len(hand.drawn):
        return None
    keys, made = hand.drawn[wishes[slot]], None
    with capture.examining(tracked):
        made = batches.of_keys(hand.job, keys)
    if made is None:
        return None
    indexes = values.plain_index(keys)
    if (record := hand.wanted.get(wishes[slot])) is not None:
        record.number = wishes[slot]
        for sample in record.samples:
            sample.files = made.files[indexes.index(sample.index)]
        process.emit(record)
        hand.in_use[turn] = record.number
    return made.batch, indexes


def install() -> None:
    if process.plan.command == "rehearse" and process.plan.side_run in ("", "forecast"):
        capture.LOOKERS.add(_look)
