"""Name the fields of a batch, and find them again in another batch or in a sample."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from ..introspect import values

EACH = "[*]"
_MOST_PARTS, _MOST_DEPTH = 256, 5


def arrays(batch: Any, count: int, path: str = "", depth: int = 0) -> Iterator[tuple[str, Any]]:
    """Each with its path. `count` is the number of samples, if a list may hold one item each."""
    if values.is_array(batch):
        yield path, batch
        return
    is_listed = isinstance(batch, (list, tuple)) and len(batch) == count > 0
    is_per_sample = is_listed and (depth > 0 or isinstance(batch[0], Mapping))
    for step, part in (values.parts(batch, _MOST_PARTS) or ()) if depth < _MOST_DEPTH else ():
        yield from arrays(part, count, path + (EACH if is_per_sample else step), depth + 1)


def at(value: Any, path: str) -> list[Any]:
    if not path:
        return [value]
    if path.startswith(EACH):
        items = value if isinstance(value, (list, tuple)) else ()
        return [found for item in items for found in at(item, path[len(EACH) :])]
    for step, part in values.parts(value, _MOST_PARTS) or ():
        if path.startswith(step) and path[len(step) : len(step) + 1] in ("", "[", "."):
            return at(part, path[len(step) :])
    return []
