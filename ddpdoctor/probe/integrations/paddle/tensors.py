"""Paddle's tensors, which are looked at through the NumPy arrays that they convert to."""

from __future__ import annotations

import math
from typing import Any

from ...introspect.value_types import ArrayType, Summary
from ..numpy import Array

_ARRAY = Array()


class Tensor(ArrayType):
    module, name = "paddle", "Tensor"

    def byte_size(self, array: Any) -> int:
        return int(math.prod(array.shape) * array.element_size())

    def content(self, array: Any, stride: int) -> bytes:
        return _ARRAY.content(array.numpy(), stride)

    def mean(self, array: Any) -> float:
        return _ARRAY.mean(array.numpy())

    def summarise(self, array: Any) -> Summary:
        return _ARRAY.summarise(array.numpy())

    def non_finite(self, array: Any) -> tuple[bool, bool]:
        return _ARRAY.non_finite(array.numpy())
