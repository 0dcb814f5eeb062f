"""Take stock of the large things that a dataset holds, each of which a worker may copy."""

from __future__ import annotations

import re
import resource
import sys
from itertools import islice
from types import FunctionType
from typing import Any

from ...evidence.measures import Holding, Inventory
from .. import adapters, descriptors, holdings, source, values
from ..devices import marks
from .subject import Subject

_WORTH_NAMING = 1 << 20
_MANY = 1000
_SAMPLED = 200
_MAX_DEPTH = 6
_EPOCH = re.compile(r"epoch(?!s)", re.I)


def take(subject: Subject) -> Inventory:
    stock = Inventory(subject.key, [])
    stock.open_file_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    stock.open_files = descriptors.count()
    stock.shares_by_descriptor = adapters.of(subject.loader).shares_by_descriptor()
    stock.tracks_epoch = subject.built_in_epoch
    measured: set[int] = set()
    for held in holdings.walk(holdings.loader_roots(subject.loader)):
        names = [*values.attributes(held.value), *vars(type(held.value))]
        if isinstance(held.value, FunctionType):
            names += [*held.value.__code__.co_names, *held.value.__code__.co_freevars]
        stock.tracks_epoch |= any(_EPOCH.search(str(name)) for name in (*names, held.path))
        stock.has_process_lock |= type(held.value).__module__ == "multiprocessing.synchronize"
        holding = _measure(held)
        if holding is None or any(id(link.value) in measured for link in held.lineage()):
            continue
        measured.add(id(held.value))
        store = source.stored_at(held)
        holding.place = store.place if store else None
        stock.holdings.append(holding)
    return stock


def _measure(held: holdings.Held) -> Holding | None:
    value = held.value
    if values.is_tensor(value) and (device := marks.device_of(value)) is not None:
        return Holding(held.path, "device", values.byte_size(value), device=str(device))
    if values.is_ndarray(value) and value.dtype.hasobject:
        kind, size, count = "objects", _total_size(value.reshape(-1)), value.size
    elif values.is_array(value):
        is_mapped = values.is_ndarray(value) and _is_mapped(value)
        kind = "tensor" if values.is_tensor(value) else "memmap" if is_mapped else "array"
        size, count = values.byte_size(value), 0
    elif isinstance(value, (list, tuple, dict, set)) and len(value) >= _MANY:
        kind, size, count = "objects", _deep_size(value, set(), 0), len(value)
    else:
        return None
    return Holding(held.path, kind, size, count) if size >= _WORTH_NAMING else None


def payload_size(value: Any) -> int:
    """Of a sample, the data of its arrays and images included."""
    total = 0
    for _, leaf in values.leaves(value):
        if values.is_image(leaf):
            total += leaf.width * leaf.height * len(leaf.getbands())
        else:
            total += values.byte_size(leaf) if values.is_array(leaf) else sys.getsizeof(leaf)
    return total


def _is_mapped(array: Any) -> bool:
    while values.is_ndarray(array):
        array = array.base
    return type(array).__name__ == "mmap"


def _total_size(items: Any, seen: set[int] | None = None, depth: int = 0) -> int:
    """From an even sample. An object that many items share is counted about once."""
    seen = set() if seen is None else seen
    if not len(items):
        return 0
    step = max(1, len(items) // _SAMPLED)
    is_indexed = hasattr(items, "__getitem__")
    sample = list(items[::step] if is_indexed else islice(items, _SAMPLED))
    sizes = [_deep_size(item, seen, depth + 1) for item in sample]
    # The first of a long run are charged with what all of them share.
    settled = sizes[len(sizes) // 2 :] if len(items) > len(sizes) else sizes
    return sum(settled) * len(items) // len(settled)


def _deep_size(value: Any, seen: set[int], depth: int) -> int:
    if id(value) in seen or isinstance(value, type) or callable(value):
        return 0
    seen.add(id(value))
    if values.is_array(value):
        return 128  # its header: the data carries no reference counts
    size = -(-sys.getsizeof(value) // 16) * 16
    if depth >= _MAX_DEPTH:
        return size
    if isinstance(value, dict):
        return size + sum(_total_size(part, seen, depth) for part in (value.keys(), value.values()))
    if isinstance(value, (list, tuple, set)):
        return size + _total_size(value, seen, depth)
    return size + _total_size(list(values.attributes(value).values()), seen, depth)
