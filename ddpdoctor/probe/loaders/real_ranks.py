"""Work out how many batches each rank of the real job gets, where fewer ranks run here."""

from __future__ import annotations

import contextlib
import copy
import inspect
from typing import Any

from ..core.process import process
from ..introspect import values
from . import adapters
from .datasets import samplers

_RANK_NAMES, _SIZE_NAMES = ("rank",), ("num_replicas", "world_size")


def batches(loader: Any) -> list[int] | None:
    if process.world_size == 1 or process.ranks_here >= process.real_world_size:
        return None
    with contextlib.suppress(Exception):
        chain = samplers(loader)
        ranked = [n for n, sampler in enumerate(chain) if _ranked_arguments(sampler)]
        if ranked:
            ranks, around = range(process.real_world_size), chain[: ranked[-1]]
            return [len(_behind(around, _for_rank(chain[ranked[-1]], rank))) for rank in ranks]
        counts = _strided_subset(loader.dataset)
        return counts and [len(_behind(chain[:-1], range(count))) for count in counts]
    return None


def _behind(around: list[Any], sampler: Any) -> Any:
    """Copies of the batch samplers around the job's own sampler, with this one in its place."""
    for outer in reversed(around):
        own = values.attributes(outer)
        name = "sampler" if "sampler" in own else "batch_sampler"
        if type(outer).__name__ == "BatchSampler":
            outer = copy.copy(outer)
            setattr(outer, name, sampler)
            sampler = outer
        else:  # its constructor may have worked its batches out
            kept = {n: own[n] for n in inspect.signature(type(outer)).parameters if n in own}
            sampler = type(outer)(**{**kept, name: sampler})
    return sampler


def _ranked_arguments(sampler: Any) -> dict[str, Any] | None:
    """The arguments that would build it again, if it takes a rank and keeps them all."""
    parameters, kept = inspect.signature(type(sampler)).parameters, values.attributes(sampler)
    takes_rank = any(n in parameters for n in _RANK_NAMES) and any(
        n in parameters for n in _SIZE_NAMES
    )
    return {name: kept[name] for name in parameters if name in kept} if takes_rank else None


def _for_rank(sampler: Any, rank: int) -> Any:
    parameters = inspect.signature(type(sampler)).parameters
    changes = {
        **dict.fromkeys(_RANK_NAMES, rank),
        **dict.fromkeys(_SIZE_NAMES, process.real_world_size),
    }
    arguments = {name: value for name, value in changes.items() if name in parameters}
    return type(sampler)(**{**(_ranked_arguments(sampler) or {}), **arguments})


def _strided_subset(dataset: Any) -> list[int] | None:
    """Each real rank's number of samples in `Subset(data, range(rank, n, world_size))`."""
    is_subset = adapters.is_a(dataset, "Subset")
    share = dataset.indices if is_subset else None
    if not isinstance(share, range) or (share.start, share.step) != (
        process.rank,
        process.world_size,
    ):
        return None
    # A range that stops early was probably rounded to the number of ranks, so we cannot tell.
    if share.stop != len(dataset.dataset):
        return None
    size = process.real_world_size
    return [len(range(rank, share.stop, size)) for rank in range(size)]
