"""Tell whether many small samples all have one form and finite values, a column at a time."""

from __future__ import annotations

import math
import operator
import sys
from collections.abc import Sequence
from typing import Any

from .. import values

_MAX_FIELDS = 16
_dtype = operator.attrgetter("dtype")
_shape = operator.attrgetter("shape")


def is_uniform(column: Sequence[Any]) -> bool:
    """False wherever a closer look is needed."""
    first = column[0]
    if len(set(map(type, column))) > 1:
        return False
    if isinstance(first, (int, str, bytes)):
        return True
    if isinstance(first, float) or values.is_numpy_scalar(first):
        return _is_finite(column)
    if values.is_array(first):
        return len(set(map(_dtype, column))) == 1 and _stacks_finitely(column)
    if type(first) is dict:
        is_alike = len(first) <= _MAX_FIELDS and len(set(map(tuple, column))) == 1
        return is_alike and all(map(is_uniform, zip(*map(dict.values, column))))
    if isinstance(first, (tuple, list)):
        is_alike = len(first) <= _MAX_FIELDS and len(set(map(len, column))) == 1
        return is_alike and all(map(is_uniform, zip(*column)))
    return False


def _is_finite(numbers: Sequence[Any]) -> bool:
    try:
        return all(map(math.isfinite, numbers))
    except TypeError:
        return False


def _stacks_finitely(arrays: Sequence[Any]) -> bool:
    try:
        if values.is_tensor(arrays[0]):
            return math.isfinite(sys.modules["torch"].stack(arrays).sum())
        is_alike = len(set(map(_shape, arrays))) == 1
        return is_alike and bool(sys.modules["numpy"].isfinite(arrays).all())
    except (RuntimeError, TypeError, ValueError):
        return False
