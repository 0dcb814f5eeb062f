"""A loader's settings, as the job would run it."""

from __future__ import annotations

import itertools
import sys
from typing import Any

from ...evidence.loaders import Loader, MethodSource
from ..core import frames, import_hooks
from ..core.process import process
from ..introspect import source, values
from ..introspect.values import length_of
from . import adapters, naming
from .datasets import is_empty_part, is_stream, leaf_datasets, samplers
from .tracked_loader import ASSUMED, REBUILDERS, TRAINERS, TrackedLoader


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
