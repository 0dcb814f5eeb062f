"""Take stock of the large things that a dataset holds, each of which a worker may copy."""

from __future__ import annotations

import re
import resource
import sys
from itertools import islice
from types import FunctionType
from typing import Any

from ...evidence.measures import Holding, Inventory
from ..introspect import descriptors, object_graph, source, value_types, values
from . import adapters, carried
from .tracked_loader import TrackedLoader

# The kinds of which a spawned worker gets a copy, if they are pickled. Tensors are shared.
COPIED = ("objects", "array", "memmap")
_WORTH_NAMING = 1 << 20
_WORTH_WEIGHING = 8 << 20
_MANY = 1000
_SAMPLED = 200
_MAX_DEPTH = 6
_EPOCH = re.compile(r"epoch(?!s)", re.I)


def take(tracked: TrackedLoader) -> Inventory:
    stock = Inventory(tracked.key, [])
    stock.open_file_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    stock.open_files = descriptors.count()
    stock.shares_by_descriptor = adapters.of(tracked.loader).shares_by_descriptor()
    stock.tracks_epoch = tracked.built_in_epoch
    measured: dict[int, tuple[Any, Holding]] = {}
    roots = object_graph.loader_roots(tracked.loader)
    for held in object_graph.walk(roots):
        names = [*values.attributes(held.value), *vars(type(held.value))]
        if isinstance(held.value, FunctionType):
            names += [*held.value.__code__.co_names, *held.value.__code__.co_freevars]
        stock.tracks_epoch |= any(_EPOCH.search(str(name)) for name in (*names, held.path))
        stock.has_process_lock |= type(held.value).__module__ == "multiprocessing.synchronize"
        holding = _measure(held)
        if holding is None or any(id(link.value) in measured for link in held.lineage()):
            continue
        measured[id(held.value)] = held.value, holding
        holding.place = source.place_of(held)
        stock.holdings.append(holding)
    copied = [pair for pair in measured.values() if pair[1].kind in COPIED]
    if sum(holding.size for _, holding in copied) >= _WORTH_WEIGHING:
        answers = carried.by_pickle(roots, [(value, holding.size) for value, holding in copied])
        for (_, holding), is_pickled in zip(copied, answers):
            holding.is_pickled = is_pickled
    return stock


def _measure(held: object_graph.Held) -> Holding | None:
    value, array = held.value, value_types.array_type(held.value)
    if (device := values.device_of(value)) is not None:
        return Holding(held.path, "device", values.byte_size(value), device=str(device))
    if values.holds_objects(value):
        found = Holding(held.path, "objects", _total_size(value.reshape(-1)), value.size)
    elif array is not None:
        found = Holding(held.path, array.holding_kind(value), array.byte_size(value))
    elif isinstance(value, (list, tuple, dict, set)) and len(value) >= _MANY:
        found = Holding(held.path, "objects", _deep_size(value, set(), 0), len(value))
    else:
        return None
    return found if found.size >= _WORTH_NAMING else None


def payload_size(value: Any) -> int:
    """The bytes that a sample takes, with the data of its arrays and images."""
    total = 0
    for _, leaf in values.leaves(value):
        known = value_types.image_type(leaf) or value_types.array_type(leaf)
        total += known.byte_size(leaf) if known else sys.getsizeof(leaf)
    return total


def _total_size(items: Any, seen: set[int] | None = None, depth: int = 0) -> int:
    """Estimated from evenly spread items. An object that many share counts about once."""
    seen = set() if seen is None else seen
    if not len(items):
        return 0
    step = max(1, len(items) // _SAMPLED)
    is_indexed = hasattr(items, "__getitem__")
    sample = list(items[::step] if is_indexed else islice(items, _SAMPLED))
    sizes = [_deep_size(item, seen, depth + 1) for item in sample]
    # What all items share is counted with the first ones, so only the later half is typical.
    settled = sizes[len(sizes) // 2 :] if len(items) > len(sizes) else sizes
    return sum(settled) * len(items) // len(settled)


def _deep_size(value: Any, seen: set[int], depth: int) -> int:
    if id(value) in seen or isinstance(value, type) or callable(value):
        return 0
    seen.add(id(value))
    if values.is_array(value):
        return 128  # only its header is copied on write, as its data has no reference counts
    size = -(-sys.getsizeof(value) // 16) * 16
    if depth >= _MAX_DEPTH:
        return size
    if isinstance(value, dict):
        return size + sum(_total_size(part, seen, depth) for part in (value.keys(), value.values()))
    if isinstance(value, (list, tuple, set)):
        return size + _total_size(value, seen, depth)
    return size + _total_size(list(values.attributes(value).values()), seen, depth)
