"""What the probe needs to know of a library's arrays, images and scalars."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, TypeVar

from ...evidence.measures import HoldingKind
from ..core.registry import Registry


class ValueType:
    """Stands for the class `name` of `module`, which is never imported for our sake."""

    module = name = ""


class Summary(NamedTuple):
    type: str
    dtype: Any
    shape: tuple[int, ...] | None
    # A cheap test. If it is true, `non_finite` has the exact answer.
    may_be_non_finite: bool


class ArrayType(ValueType):
    """Its arrays have `shape`, `dtype`, `ndim` and `tolist`."""

    def byte_size(self, array: Any) -> int:
        raise NotImplementedError

    def content(self, array: Any, stride: int) -> bytes:
        """The bytes of every `stride`-th element."""
        raise NotImplementedError

    def mean(self, array: Any) -> float:
        raise NotImplementedError

    def summarise(self, array: Any) -> Summary:
        raise NotImplementedError

    def non_finite(self, array: Any) -> tuple[bool, bool]:
        """Whether it holds NaN, and whether it holds Inf."""
        raise NotImplementedError

    def are_alike_and_finite(self, arrays: Sequence[Any]) -> bool:
        """For many small ones of one dtype, faster than one by one. False if in doubt."""
        return False

    def stacked(self, arrays: Sequence[Any]) -> Any:
        raise NotImplementedError

    def compact(self, array: Any) -> Any:
        """Itself, or a copy if pickling it would take along all that it is a view of."""
        return array

    def is_made_up(self, array: Any) -> bool:
        """Whether its values come from a kernel that was skipped."""
        return False

    def holding_kind(self, array: Any) -> HoldingKind:
        return "array"

    def device_of(self, array: Any) -> Any:
        """The accelerator, real or simulated, that holds it; or None."""
        return None

    def is_shared(self, array: Any) -> bool:
        """Whether other processes see changes to it."""
        return False

    def always_pickles(self, array: Any) -> bool:
        return False

    def unobserved(self) -> AbstractContextManager[Any] | None:
        """A context in which the stand-in accelerator does not see what is done to arrays."""
        return None


class ImageType(ValueType):
    def byte_size(self, image: Any) -> int:
        raise NotImplementedError

    def content(self, image: Any) -> bytes:
        raise NotImplementedError

    def summarise(self, image: Any) -> Summary:
        raise NotImplementedError

    def class_numbers(self, image: Any) -> list[int] | None:
        """The values of its pixels, if it could be a mask."""
        raise NotImplementedError


class ScalarType(ValueType):
    def python_type(self, scalar: Any) -> type | None:
        """bool, int or float, if it is like one of them."""
        raise NotImplementedError


ARRAYS: Registry[ArrayType] = Registry()
IMAGES: Registry[ImageType] = Registry()
SCALARS: Registry[ScalarType] = Registry()

Known = TypeVar("Known", bound=ValueType)


def _finder(registry: Registry[Known]) -> Callable[[Any], Known | None]:
    """It is asked about every field of every sample, so it remembers the classes that it knows."""
    # By id, as a metaclass may leave a class without a hash. Holding the class keeps its id taken.
    seen: dict[int, tuple[type, Known]] = {}

    def find(value: Any) -> Known | None:
        cls = type(value)
        if id(cls) in seen:
            return seen[id(cls)][1]
        for known in registry if cls.__module__ != "builtins" else ():
            if issubclass(cls, getattr(sys.modules.get(known.module), known.name, ())):
                seen[id(cls)] = cls, known
                return known
        return None

    return find


array_type, image_type, scalar_type = _finder(ARRAYS), _finder(IMAGES), _finder(SCALARS)
