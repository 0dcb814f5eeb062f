"""Which keys of a dataset to scan: those of its sampler, less what the options leave out."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from ...evidence.loaders import Loader
from .. import state, values
from ..loaders.subject import Subject, samplers

_STOCK_SAMPLERS = (
    "SequentialSampler RandomSampler DistributedSampler WeightedRandomSampler "
    "SequenceSampler DistributedBatchSampler SeedableRandomSampler"
)
_GOLDEN_RATIO = 0.6180339887498949


def takes_every_index(subject: Subject, facts: Loader) -> bool:
    """Then the sampler need not be walked, which for a shuffle takes memory for every index."""
    sampler = samplers(subject.loader)[-1]
    is_stock = facts.sampler in _STOCK_SAMPLERS.split() and not _is_users(type(sampler))
    is_plain = (is_stock and subject.loader._auto_collation) or isinstance(sampler, range)
    source = values.attributes(sampler).get("data_source", subject.loader.dataset)
    return is_plain and facts.length is not None and source is subject.loader.dataset


def _is_users(cls: type) -> bool:
    return not cls.__module__.startswith(("torch.", "paddle.", "accelerate."))


def from_sampler(subject: Subject, facts: Loader, drawn: list[Any]) -> tuple[Sequence[Any], Any]:
    """The keys; and, where they are all the indexes, those that the sampler really draws."""
    loader = subject.loader
    flat = [key for batch in drawn for key in batch] if loader._auto_collation else drawn
    plain = [values.plain_index(key) for key in flat]
    are_indexes = all(type(key) is int and 0 <= key < (facts.length or 0) for key in plain)
    if are_indexes and facts.sampler == "SubsetRandomSampler":
        return sorted(values.plain_index(list(samplers(loader)[-1].indices))), None
    if are_indexes and facts.length is not None:
        is_whole = len(drawn) == subject.epoch_length and facts.world_size == 1
        return range(facts.length), set(plain) if is_whole else None
    # Sorted, so that a shuffling sampler gives the same positions on every node and in every run.
    by_name = {ascii(name): key for name, key in zip(plain, flat)}
    return [by_name[name] for name in sorted(by_name, key=lambda name: (len(name), name))], None


class _Spread(Sequence[Any]):
    """One key from each stretch, at a varying place, or periodic faults would slip through."""

    def __init__(self, keys: Sequence[Any], fraction: float) -> None:
        self._keys, self._count = keys, math.ceil(len(keys) * fraction)

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, position: Any) -> Any:
        start, stop = (n * len(self._keys) // self._count for n in (position, position + 1))
        return self._keys[start + int(position * _GOLDEN_RATIO % 1 * (stop - start))]


def narrow(keys: Sequence[Any]) -> Sequence[Any]:
    """By --shard and --sample. --limit is left to the scan, which may be resumed without it."""
    plan = state.plan
    if plan.shard:
        number, count = plan.shard
        keys = keys[len(keys) * number // count : len(keys) * (number + 1) // count]
    return _Spread(keys, plan.sample) if plan.sample else keys
