"""Find class numbers outside --num-classes, which on a GPU end in a device-side assert."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from ...evidence.base import Failure
from ..core.process import process
from ..introspect import value_types, values
from .limits import numbers_outside

_NAMED = re.compile(r"label|target|class|categor|mask|seg|^(y|gt|cls)(_|$)", re.I)
_NOT_CLASSES = re.compile(
    r"attention|attn|pad|len|weight|size|name|path|_id$(?<!class_id)|idx|index", re.I
)
_IGNORED_BY_DEFAULT = -100  # by the frameworks' losses
_SHOWN = 5


def _is_label(path: str) -> bool:
    """The second field of a pair, or one that is named like it."""
    names = re.findall(r"\['([^']*)'\]|\.(\w+)", path)
    if not names:
        return path.startswith("sample[1]")
    name = "".join(names[-1])
    return bool(_NAMED.search(name)) and not _NOT_CLASSES.search(name)


def _numbers(leaf: Any) -> list[int] | None:
    """The class numbers in it. Of an array: those out of range, or else its lowest and highest."""
    if (image := value_types.image_type(leaf)) is not None:
        return image.class_numbers(leaf)
    if values.number_type(leaf) is int:
        return [int(leaf)]
    if not values.is_array(leaf) or "int" not in str(leaf.dtype):
        return None
    ends = [int(leaf.min()), int(leaf.max())] if values.byte_size(leaf) else []
    if not any(map(_is_outside, ends)):
        return ends
    return numbers_outside(leaf, 0, (process.plan.num_classes or 0) - 1)


def _is_outside(number: int) -> bool:
    return not 0 <= number < (process.plan.num_classes or 0)


def fields(sample: Any) -> Iterator[tuple[str, list[int]]]:
    for path, leaf in values.leaves(sample, "sample", limit=None):
        numbers = _numbers(leaf) if _is_label(path) else None
        if numbers is not None:
            yield re.sub(r"(?<=\])\[\d+\]$", "[*]", path), numbers


def fault(found: list[tuple[str, list[int]]]) -> Failure | None:
    ignored = (_IGNORED_BY_DEFAULT, *process.plan.ignore_labels)
    for path, numbers in found:
        wrong = [number for number in numbers if _is_outside(number) and number not in ignored]
        if wrong:
            return Failure(path, ", ".join(map(str, wrong[:_SHOWN])))
    return None
