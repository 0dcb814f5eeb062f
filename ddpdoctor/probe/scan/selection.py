"""Which keys of a dataset to scan: those of its sampler, less what the options leave out."""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ...evidence.job import NotExamined
from ...evidence.loaders import Loader
from ..core import forked
from ..core.process import process
from ..core.registry import Registry
from ..introspect import values
from ..loaders import sampling
from ..loaders.datasets import samplers
from ..loaders.tracked_loader import TrackedLoader
from .assignment import Assignment

# Samplers, by package and class, that may ask for any index of their dataset.
STOCK_SAMPLERS: Registry[str] = Registry()
_GOLDEN_RATIO = 0.6180339887498949


@dataclass
class Selection:
    job: Assignment
    # How many samples there are before the options narrow them.
    total: int | None
    # The batches of a sampler that had to be walked; and its indexes, if it leaves some out.
    drawn: list[Any] | None = None
    asked_for: set[Any] | None = None

    def keys_with(self, position: int) -> list[Any]:
        """Those of the batch in which the sampler draws this sample; none if it does not."""
        wanted = values.plain_index(self.job.keys[position])
        if not self.job.loader._auto_collation:
            return [self.job.keys[position]]
        return next((list(b) for b in self.drawn or () if wanted in map(values.plain_index, b)), [])


def select(tracked: TrackedLoader, facts: Loader) -> Selection | None:
    """None where the sampler fails."""
    if facts.stream:
        return Selection(Assignment(tracked.loader, facts, range(sys.maxsize), True), facts.length)
    if _takes_every_index(tracked, facts):
        job = Assignment(tracked.loader, facts, narrow(range(facts.length or 0)), True)
        return Selection(job, facts.length)
    drawn = sampling.walk(tracked, facts, to_its_end=True)
    if drawn is None:
        return None
    keys, asked_for = _from_sampler(tracked, facts, drawn)
    if not isinstance(keys, range) and len(drawn) != tracked.epoch_length:
        why = f"its sampler has no end; the first {len(keys):,} were taken"
        process.emit(NotExamined(f"further keys of {facts.name}", why, blocking=True))
    job = Assignment(tracked.loader, facts, narrow(keys), False)
    return Selection(job, len(keys), drawn, asked_for)


def _takes_every_index(tracked: TrackedLoader, facts: Loader) -> bool:
    """If so, the sampler need not be walked. For a shuffle, that takes memory for each index."""
    sampler = samplers(tracked.loader)[-1]
    is_stock = f"{type(sampler).__module__.partition('.')[0]}.{facts.sampler}" in STOCK_SAMPLERS
    is_plain = (is_stock and tracked.loader._auto_collation) or isinstance(sampler, range)
    source = values.attributes(sampler).get("data_source", tracked.loader.dataset)
    return is_plain and facts.length is not None and source is tracked.loader.dataset


def _from_sampler(
    tracked: TrackedLoader, facts: Loader, drawn: list[Any]
) -> tuple[Sequence[Any], Any]:
    """The keys; and, where they are all the indexes, those that the sampler really draws."""
    loader = tracked.loader
    flat = [key for batch in drawn for key in batch] if loader._auto_collation else drawn
    plain = [values.plain_index(key) for key in flat]
    are_indexes = all(type(key) is int and 0 <= key < (facts.length or 0) for key in plain)
    if are_indexes and facts.sampler == "SubsetRandomSampler":
        return sorted(values.plain_index(list(samplers(loader)[-1].indices))), None
    if are_indexes and facts.length is not None:
        if _ends_where_the_sampler_does(loader.dataset, set(plain), facts.length):
            return range(len(set(plain))), None
        is_whole = len(drawn) == tracked.epoch_length and facts.world_size == 1
        return range(facts.length), set(plain) if is_whole else None
    # Sorted, so that a shuffling sampler gives the same positions on every node and in every run.
    by_name = {ascii(name): key for name, key in zip(plain, flat)}
    return [by_name[name] for name in sorted(by_name, key=lambda name: (len(name), name))], None


def _ends_where_the_sampler_does(dataset: Any, asked_for: set[int], length: int) -> bool:
    """A dataset may hold only its rank's share, give the whole length, and have its own sampler."""

    def is_beyond(index: int) -> bool:
        try:
            dataset[index]
        except IndexError:
            return True
        return False

    count = len(asked_for)
    if process.world_size == 1 or not 0 < count < length or max(asked_for) >= count:
        return False
    return bool(forked.result_of(lambda: is_beyond(count) and is_beyond(length - 1)))


class _Spread(Sequence[Any]):
    """One key from each stretch. Its place varies, so that periodic faults are not missed."""

    def __init__(self, keys: Sequence[Any], fraction: float) -> None:
        self._keys, self._count = keys, math.ceil(len(keys) * fraction)

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, position: Any) -> Any:
        start, stop = (n * len(self._keys) // self._count for n in (position, position + 1))
        return self._keys[start + int(position * _GOLDEN_RATIO % 1 * (stop - start))]


def narrow(keys: Sequence[Any]) -> Sequence[Any]:
    """Apply --shard and --sample. The sweep applies --limit, as it may be resumed without it."""
    plan = process.plan
    if plan.shard:
        number, count = plan.shard
        keys = keys[len(keys) * number // count : len(keys) * (number + 1) // count]
    return _Spread(keys, plan.sample) if plan.sample else keys
