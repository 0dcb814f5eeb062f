"""Work out how many batches each rank of the real job gets, where fewer ranks run here."""

from __future__ import annotations

import contextlib
import inspect
import math
from typing import Any

from ..core.process import process
from ..introspect import values
from . import adapters
from .tracked_loader import samplers

_RANK_NAMES, _SIZE_NAMES = ("rank",), ("num_replicas", "world_size")


def batches(loader: Any) -> list[int] | None:
    if not 1 < process.world_size < process.real_world_size:
        return None
    with contextlib.suppress(Exception):
        chain = samplers(loader)
        sampler = next((s for s in reversed(chain) if _ranked_arguments(s)), None)
        ranks = range(process.real_world_size)
        if sampler is None:
            counts = _strided_subset(loader.dataset)
        else:
            counts = [len(_for_rank(sampler, rank)) for rank in ranks]
        if sampler is chain[0]:
            return counts
        rounding = math.floor if loader.drop_last else math.ceil
        return counts and [rounding(count / loader.batch_size) for count in counts]
    return None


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
