"""A loader under examination: its identity, and its settings as the job would run it."""

from __future__ import annotations

import contextlib
import itertools
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ...evidence.base import Frame
from ...evidence.loaders import Loader, MethodSource, Outcome, Trial, TrialEnded
from ..core import frames, import_hooks
from ..core.process import process
from ..core.registry import Registry
from ..introspect import object_graph, source, values
from ..introspect.values import length_of
from . import adapters, naming

ASSUMED = "_ddpdoctor_assumed"


class Rebuilder(NamedTuple):
    """A library that builds a loader of its own from the user's, with a sampler for the rank."""

    package: str
    # It shares the batches of that loader out among the ranks afterwards.
    splits_batches: bool = False


REBUILDERS: Registry[Rebuilder] = Registry()
# The ends of the paths of trainers' files, whose loops move each batch to the device.
TRAINERS: Registry[str] = Registry()


@dataclass(eq=False)
class TrackedLoader:
    key: str
    name: str
    place: Frame | None
    loader: Any
    after_cut: bool = False
    # Built while a spawned process imported the script, which may never use it.
    incidental: bool = False
    pid: int = field(default_factory=os.getpid)
    # The frame whose variable `name` is, until the loader has been stored there.
    holder: Any = None
    # No variable was seen to receive it, so `name` is made up.
    is_unnamed: bool = False
    # Its line has built several like it already.
    is_one_of_many: bool = False
    facts: Loader | None = None
    built_in_epoch: bool = False
    iterated: bool = False
    split_later: bool = False
    draws_randomness: bool = False
    is_costly: bool = False
    # Its scan waits for the first training step, and the job loads nothing until then.
    is_postponed: bool = False
    waiting: list[Trial] = field(default_factory=list)
    # The sampler's first batches, how many it has in all, and whether these are all of them.
    index_batches: list[Any] | None = None
    # In a rehearsal: all that were drawn.
    drawn: list[Any] | None = None
    epoch_length: int | None = None
    is_whole_epoch: bool = False
    seed: int = 0
    results: dict[str, TrialEnded] = field(default_factory=dict)
    # The ids of the trials in which workers had more to tell than their batches.
    eventful: set[str] = field(default_factory=set)
    # What a trial delivered, to feed the job's own loop.
    batches: list[Any] = field(default_factory=list)
    batches_are_epoch: bool = False

    def outcome_of(self, cell: Trial) -> Outcome | None:
        """In this attempt or an earlier one."""
        result = self.results.get(cell.id)
        return result.outcome if result else process.plan.settled.get(cell.id)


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


def _start_method(loader: Any) -> tuple[str, MethodSource]:
    import multiprocessing

    if loader.multiprocessing_context is not None:
        return loader.multiprocessing_context.get_start_method(), "multiprocessing_context"
    default = multiprocessing.get_all_start_methods()[0]
    method = multiprocessing.get_start_method(allow_none=True) or default
    if method == default:
        return method, "default"
    return method, "parent" if multiprocessing.parent_process() else "set_start_method"


def _name_in_use(tracked: TrackedLoader) -> str:
    """Refine its name now that it is stored: `loaders['val']`, or the parameter it is in."""
    holder, tracked.holder = tracked.holder, None
    real = getattr(tracked.loader, "real", tracked.loader)
    if tracked.is_unnamed:
        found = naming.variable_holding(real)
        tracked.is_unnamed = not found
        return found or tracked.name
    held = holder.f_locals.get(tracked.name.partition("[")[0]) if holder else None
    for step, item in (values.parts(held, 100) or []) if isinstance(held, (dict, list)) else []:
        if item is real:
            return tracked.name.partition("[")[0] + step
    return tracked.name


def _is_in_use(package: str) -> bool:
    return package in sys.modules and not import_hooks.is_namesake(package)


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


def describe(tracked: TrackedLoader) -> Loader:
    adapter = adapters.of(tracked.loader)
    loader, dataset = tracked.loader, tracked.loader.dataset
    method, method_source = _start_method(loader)
    chain = samplers(loader)
    batch_sizes = [values.attributes(s).get("batch_size") for s in chain]
    leaf = leaf_datasets(dataset)[0]
    tracked.seed = adapter.next_seed(loader)
    return Loader(
        key=tracked.key,
        name=_name_in_use(tracked),
        place=tracked.place,
        dataset=type(leaf).__name__,
        dataset_place=source.class_place(type(leaf), "__getitem__", "__iter__"),
        length=length_of(dataset),
        stream=is_stream(dataset),
        batch_size=next((size for size in batch_sizes if isinstance(size, int)), None),
        drop_last=bool(loader.drop_last),
        workers=int(loader.num_workers),
        method=method,
        method_source=method_source,
        prefetch=loader.prefetch_factor or 2,
        persistent=bool(loader.persistent_workers),
        pin_memory=bool(loader.pin_memory),
        sampler=type(chain[-1]).__name__,
        shuffled="Random" in type(chain[-1]).__name__
        or bool(values.attributes(chain[-1]).get("shuffle")),
        collate=values.function_name(loader.collate_fn),
        default_collate=adapter.is_default_collate(loader.collate_fn),
        init_place=frames.definition_of(loader.worker_init_fn),
        world_size=process.world_size,
        without_grad=not adapter.is_grad_enabled(),
        assumed=ASSUMED in vars(loader),
        iterated=tracked.iterated,
        split_later=tracked.split_later
        or (not tracked.iterated and any(_is_in_use(r.package) for r in REBUILDERS)),
        seed=tracked.seed,
        framework=adapter.name,
        uses_shared_memory=getattr(loader, "use_shared_memory", True),
        epoch_batches=length_of(loader),
        is_empty_part=is_empty_part(dataset),
        is_read_by_trainer=_is_called_by_trainer(),
    )


def is_read_to_its_end(facts: Loader) -> bool:
    """Whether the line that asks for batches now is sure to come to the epoch's last."""
    place = frames.caller()
    return facts.is_read_by_trainer or bool(place and source.is_plain_loop(place.file, place.line))


def _is_called_by_trainer() -> bool:
    """A trainer's loop has asked for batches, with no line of the user's in between."""
    inside = itertools.takewhile(lambda frame: not frame.user, frames.stack()[::-1])
    return any(frame.file.endswith(tuple(TRAINERS)) for frame in inside)
