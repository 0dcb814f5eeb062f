"""Mark a tensor with the batch and the fields that it was made from."""

from __future__ import annotations

from typing import Any

from ...introspect import values
from ...scan.learning import Origin
from .learning import reading
from .stand_in import marks
from .tensors import is_tensor

_ORIGIN = "_ddpdoctor_origin"
# The result has all the values of its first argument; or has some, or has others among them.
_KEEPING = {"_to_copy", "clone", "cat", "stack", "repeat", "flip", "roll", "constant_pad_nd"}
_PICKING = {"index", "index_select", "masked_select", "gather", "upsample_nearest2d"}
_CHANGING = {"clamp", "clamp_min", "clamp_max", "masked_fill", "index_put", "fill", "where"}
_SHIFTS = {"add": 1, "sub": -1}


def follow(tensor: Any, origin: Origin) -> None:
    with values.unobserved():
        known = origin_of(tensor)  # two fields may be one tensor
        is_same = known is not None and known[:2] == origin[:2]
        mark(
            tensor,
            origin._replace(paths=origin.paths | known.paths) if known and is_same else origin,
        )


def origin_of(value: Any) -> Origin | None:
    storage = marks.storage_of(value) if is_tensor(value) else None
    origin: Origin | None = getattr(storage, _ORIGIN, None)
    if (
        origin
        and origin.paths
        and value.dim()
        and value.stride(0) > 1 < len(value) == value.numel()
    ):
        return origin._replace(column=value.storage_offset() % value.stride(0))
    return origin


def mark(tensor: Any, origin: Origin) -> None:
    if is_tensor(tensor) and (storage := marks.storage_of(tensor)) is not None:
        setattr(storage, _ORIGIN, origin)


def derived(name: str, args: tuple[Any, ...], oldest: Origin) -> Origin:
    """The origin of a kernel's result."""
    args = args[::-1] if name == "add" and origin_of(args[0]) is None else args
    sources = args[0] if isinstance(args[0], (list, tuple)) else args[:1]
    sources = {"where": args[1:3], "copy": args[1::-1]}.get(name, sources)
    kept = [o for o in map(origin_of, sources) if o and o.paths and o[:2] == oldest[:2]]
    if not kept or len({(each.offset, each.offsets) for each in kept}) > 1:
        return Origin(oldest.loader, oldest.number)
    paths = frozenset().union(*(each.paths for each in kept))
    origin = kept[0]._replace(paths=paths, is_exact=all(each.is_exact for each in kept))
    if name in _KEEPING or (name == "copy" and origin_of(args[0]) is None):
        return origin
    if name in _PICKING or name in _CHANGING or name == "copy":
        return origin._replace(is_exact=False)
    if name in _SHIFTS and len(args) == 2 and type(args[1]) is int:
        return origin._replace(offset=origin.offset + _SHIFTS[name] * args[1])
    if name == "add" and len(args) == 2 and not origin.offsets and _are_offsets(*args):
        return origin._replace(offsets=tuple(args[1].reshape(-1).tolist()))
    return Origin(oldest.loader, oldest.number)


def _are_offsets(rows: Any, added: Any) -> bool:
    """One whole number for each column, and none that comes from the data."""
    if not is_tensor(added) or origin_of(added) is not None or added.is_floating_point():
        return False
    is_row = rows.dim() == 2 and added.shape in (rows.shape[1:], (1, rows.shape[1]))
    return is_row and rows.shape[1] > 1 and reading.is_readable(added)
