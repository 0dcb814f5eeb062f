"""Look into a loader's dataset and its samplers, through those that only wrap others."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import Any

from ..introspect import object_graph, values
from ..introspect.values import length_of
from . import adapters


def is_stream(dataset: Any) -> bool:
    return adapters.is_a(dataset, "IterableDataset")


def identity_of(dataset: Any) -> object:
    """Equal for one dataset, and for streams that are built anew from the same plain settings."""
    settings = values.attributes(dataset) if is_stream(dataset) else {}
    if settings and all(isinstance(v, (*values.SCALARS, os.PathLike)) for v in settings.values()):
        return type(dataset), ascii(settings)
    return id(dataset)


def loads_batches(dataset: Any) -> bool:
    """Whether it has `__getitems__`. Subset's only passes each index on, so that does not count."""
    if type(dataset).__name__ == "Subset" and adapters.is_a(dataset, "Subset"):
        return loads_batches(dataset.dataset)
    return bool(getattr(dataset, "__getitems__", None))


def samplers(loader: Any) -> list[Any]:
    """The loader's index sampler and those that it wraps, from the outside in."""
    chain = [loader._index_sampler]
    while len(chain) < 8:
        own = values.attributes(chain[-1])
        inner = own.get("sampler", own.get("batch_sampler"))
        if inner is None:
            break
        chain.append(inner)
    return chain


def leaf_datasets(dataset: Any) -> list[Any]:
    if adapters.is_a(dataset, "Subset"):
        return leaf_datasets(dataset.dataset)
    if adapters.is_a(dataset, "ConcatDataset"):
        return [leaf for part in dataset.datasets for leaf in leaf_datasets(part)]
    return [dataset]


def is_empty_part(dataset: Any) -> bool:
    """Whether it is empty as a share of other data is, and not for having found no files."""
    leaves = leaf_datasets(dataset)
    held = (held.value for held in object_graph.walk({"": dataset}))
    return length_of(dataset) == 0 and (
        any(map(length_of, leaves)) or any(values.is_array(v) and len(v.shape) > 1 for v in held)
    )


def innermost(dataset: Any, index: Any) -> tuple[Any, Any]:
    """Follow an index through Subset and ConcatDataset."""
    import bisect

    while isinstance(index, int):
        if adapters.is_a(dataset, "Subset"):
            dataset, index = dataset.dataset, values.plain_index(dataset.indices[index])
        elif adapters.is_a(dataset, "ConcatDataset"):
            part = bisect.bisect_right(dataset.cumulative_sizes, index)
            index -= dataset.cumulative_sizes[part - 1] if part else 0
            dataset = dataset.datasets[part]
        else:
            break
    return dataset, index


def is_split_of(dataset: Any, whole: Any) -> bool:
    is_part = adapters.is_a(dataset, "Subset") and dataset.dataset is whole
    return is_part and not isinstance(dataset.indices, range)


def stored_worker_count(loader: Any) -> str:
    """The attribute, if any, in which the dataset keeps the loader's number of workers."""
    for held in object_graph.walk(object_graph.loader_roots(loader)) if loader.num_workers else ():
        # A copy of all the command-line options is not a sign that the count is used.
        if held.parent and not adapters.is_a(held.value, "Dataset"):
            continue
        for name, value in values.attributes(held.value).items():
            if "workers" in name and type(value) is int and value == loader.num_workers:
                return f"{held.path}.{name}"
    return ""


@contextlib.contextmanager
def sampler_counts_kept(loader: Any) -> Iterator[None]:
    """A sampler may count its own passes as epochs, and those of an examination are none."""
    chain = [sampler for sampler in samplers(loader) if hasattr(sampler, "__dict__")]
    before = [{**vars(type(sampler)), **vars(sampler)} for sampler in chain]
    try:
        yield
    finally:
        for sampler, held in zip(chain, before):
            now = vars(sampler)
            now.update({name: n for name, n in held.items() if type(n) is int and name in now})
