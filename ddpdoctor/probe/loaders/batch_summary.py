"""What is recorded of a sample or a batch: digests and shapes, never the data."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

from ...evidence.loaders import FieldShapes, Seen
from ..introspect import value_types, values

_MAX_FIELDS = 8


def seen(index: Any, sample: Any, read: list[str], in_detail: bool) -> Seen:
    fields = (values.parts(sample, _MAX_FIELDS) if in_detail else None) or []
    found = [values.digest(sample), *(values.digest(field) for _, field in fields)]
    return Seen(index, found, _level(sample) if in_detail else None, read)


def digests(batch: Any) -> tuple[int, int]:
    form = [(path, values.look(leaf)) for path, leaf in values.leaves(batch)]
    return values.digest(batch), values.digest(form)


def _level(sample: Any) -> float | None:
    """A number that light augmentation leaves about the same."""
    for _, leaf in values.leaves(sample):
        with contextlib.suppress(Exception), values.unobserved():
            if (array := value_types.array_type(leaf)) is not None:
                return array.mean(leaf)
            if isinstance(leaf, float):
                return float(leaf)
    return None


def differing_fields(indexes: list[Any], samples: Any) -> list[FieldShapes]:
    """The fields in which the samples differ, or all of them if they do not."""
    if not isinstance(samples, list) or len(samples) != len(indexes):
        return []
    found: list[FieldShapes] = []

    def compare(path: str, items: list[Any], depth: int) -> None:
        looks = [values.look(item) for item in items]
        parts = [values.parts(item, 32) for item in items]
        if len(set(looks)) > 1 or depth > 5 or not all(parts):
            types = sorted(set(map(values.kind_name, items)))
            has_keys = bool(items) and isinstance(items[0], Mapping)
            found.append(FieldShapes(path, indexes, looks, types, has_keys))
            return
        for step, _ in parts[0] or []:
            compare(path + step, [dict(part or []).get(step) for part in parts], depth + 1)

    compare("sample", samples, 0)
    return ([field for field in found if len(set(field.looks)) > 1] or found)[:_MAX_FIELDS]
