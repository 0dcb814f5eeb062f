"""Tell whether many small samples all have one form and finite values, a column at a time."""

from __future__ import annotations

import contextlib
import math
import operator
from collections.abc import Sequence
from typing import Any

from ..introspect import value_types, values

_MAX_FIELDS = 16
_dtype = operator.attrgetter("dtype")


def is_uniform(column: Sequence[Any]) -> bool:
    """False wherever a closer look is needed."""
    first = column[0]
    if len(set(map(type, column))) > 1:
        return False
    if values.number_type(first) is bool or _is_flag(first):
        return len(set(map(bool, column))) == 1
    if isinstance(first, (int, str, bytes)):
        return True
    if isinstance(first, float) or values.is_library_scalar(first):
        return _is_finite(column)
    if (array := value_types.array_type(first)) is not None:
        with contextlib.suppress(RuntimeError, TypeError, ValueError):
            return len(set(map(_dtype, column))) == 1 and array.are_alike_and_finite(column)
        return False
    if type(first) is dict:
        is_alike = len(first) <= _MAX_FIELDS and len(set(map(tuple, column))) == 1
        return is_alike and all(map(is_uniform, zip(*map(dict.values, column))))
    if isinstance(first, (tuple, list)):
        is_alike = len(first) <= _MAX_FIELDS and len(set(map(len, column))) == 1
        return is_alike and all(map(is_uniform, zip(*column)))
    return False


def _is_flag(value: Any) -> bool:
    return values.is_array(value) and not value.ndim and str(value.dtype).endswith("bool")


def _is_finite(numbers: Sequence[Any]) -> bool:
    try:
        return all(map(math.isfinite, numbers))
    except TypeError:
        return False
