"""NumPy's arrays, scalars, random generators and memory maps."""

from __future__ import annotations

import functools
import operator
import sys
import zlib
from collections.abc import Callable, Sequence
from typing import Any

from ...evidence.measures import HoldingKind
from ..core.integration import Integration
from ..core.patching import Patch
from ..core.process import process
from ..introspect import value_types, values
from ..introspect.value_types import ArrayType, ScalarType, Summary
from ..loaders import generators, pickling
from ..loaders.generators import GeneratorType


def _numpy() -> Any:
    return sys.modules["numpy"]


class Array(ArrayType):
    module, name = "numpy", "ndarray"

    def byte_size(self, array: Any) -> int:
        return int(array.nbytes)

    def content(self, array: Any, stride: int) -> bytes:
        picked = array.reshape(-1)[::stride] if stride > 1 else array
        if array.dtype.hasobject:
            return str(values.digest(picked.tolist())).encode()
        return bytes(picked.tobytes())

    def mean(self, array: Any) -> float:
        return float(array.mean())

    def summarise(self, array: Any) -> Summary:
        kind = array.dtype.kind
        is_suspect = kind in "fc" and not _numpy().isfinite(array).all()
        return Summary("ndarray", "str" if kind in "US" else array.dtype, array.shape, is_suspect)

    def non_finite(self, array: Any) -> tuple[bool, bool]:
        if array.dtype.kind not in "fc":
            return False, False
        return bool(_numpy().isnan(array).any()), bool(_numpy().isinf(array).any())

    def are_alike_and_finite(self, arrays: Sequence[Any]) -> bool:
        is_alike = len(set(map(operator.attrgetter("shape"), arrays))) == 1
        return is_alike and bool(_numpy().isfinite(arrays).all())

    def stacked(self, arrays: Sequence[Any]) -> Any:
        return _numpy().stack(arrays)

    def holding_kind(self, array: Any) -> HoldingKind:
        if array.dtype.hasobject:
            return "objects"
        while isinstance(array, _numpy().ndarray):
            array = array.base
        return "memmap" if type(array).__name__ == "mmap" else "array"

    def always_pickles(self, array: Any) -> bool:
        return not array.dtype.hasobject


_LIKE: dict[str, type] = {"b": bool, "i": int, "u": int, "f": float}


class _Scalar(ScalarType):
    module, name = "numpy", "generic"

    def python_type(self, scalar: Any) -> type | None:
        return _LIKE.get(scalar.dtype.kind)


def _position(state: dict[str, Any]) -> tuple[int, Any]:
    inner = state["state"]
    if state["bit_generator"] == "MT19937":
        return zlib.crc32(inner["key"], inner["pos"]), (*inner["key"].tolist(), inner["pos"])
    return values.digest(state), inner.get("inc", object())


def _is_a(value: Any, name: str) -> bool:
    return issubclass(type(value), getattr(sys.modules.get("numpy.random"), name, ()))


class _RandomState(GeneratorType):
    kind, global_name = "legacy", "numpy.random"

    def matches(self, value: Any) -> bool:
        return _is_a(value, "RandomState")

    def global_one(self) -> Any:
        return sys.modules["numpy.random"].mtrand._rand if "numpy.random" in sys.modules else None

    def position(self, generator: Any) -> tuple[int, Any]:
        return _position(generator.get_state(legacy=False))


class _Generator(GeneratorType):
    kind = "numpy"

    def matches(self, value: Any) -> bool:
        return _is_a(value, "Generator")

    def reseed(self, generator: Any, seed: int) -> None:
        generator.bit_generator.state = type(generator.bit_generator)(seed).state

    def position(self, generator: Any) -> tuple[int, Any]:
        return _position(generator.bit_generator.state)

    def restorer(self, generator: Any) -> Callable[[], object]:
        bits = generator.bit_generator
        return functools.partial(setattr, bits, "state", bits.state)


INTEGRATION = Integration(
    "numpy",
    "2",
    patches={
        "seeding": [Patch("numpy.random", "NumPy's seed", lambda m: m.seed(process.rank))],
    },
    tells={
        value_types.ARRAYS: [Array()],
        value_types.SCALARS: [_Scalar()],
        generators.TYPES: [_RandomState(), _Generator()],
        pickling.KINDS: [pickling.by_class("file", r"numpy\..*NpzFile")],
    },
)
