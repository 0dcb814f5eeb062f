"""Reduce a sample to its structure, and notice NaN and Inf on the way. Runs for every sample."""

from __future__ import annotations

import math
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from .. import values

# (type, dtype, shape, keys, fields), nested and hashable.
Signature = tuple[Any, ...]
_NUMBER: Signature = ("number", None, None, None, ())
_POSITIONS = 8
_MAX_KEYS = 64
_MAX_DEPTH = 6
# Any position but one of the sample's own first few.
_ITEM = re.compile(r"(?<!^sample)\[\d+\]|\[\d\d+\]")


class Field(NamedTuple):
    path: str
    type: str
    dtype: str | None
    shape: tuple[int, ...] | None
    keys: tuple[str, ...] | None


class Signer:
    def __init__(self) -> None:
        self._by_type: dict[type, Callable[[Any, int], Signature]] = {}
        # Cheap tests set this; `non_finite` then gives the exact answer.
        self.suspicious = False

    def sign(self, value: Any, depth: int = 0) -> Signature:
        method = self._by_type.get(type(value))
        if method is None:
            method = self._by_type[type(value)] = self._choose(value)
        return method(value, depth)

    def _choose(self, value: Any) -> Callable[[Any, int], Signature]:
        if values.is_tensor(value):
            return self._tensor
        if values.is_ndarray(value):
            return self._ndarray
        if values.is_paddle_tensor(value):
            return lambda value, depth: self._ndarray(value.numpy(), depth)
        if values.is_image(value):
            return self._image
        if _is_float(value):
            return self._float
        if isinstance(value, int) or (values.is_numpy_scalar(value) and value.dtype.kind in "iub"):
            return lambda value, depth: _NUMBER
        if isinstance(value, Mapping):
            return self._mapping
        if isinstance(value, (list, tuple)):
            return self._sequence
        if values.parts(value):
            return self._record
        name = "str" if isinstance(value, str) else values.look(value)
        return lambda value, depth: (name, None, None, None, ())

    def _tensor(self, tensor: Any, depth: int) -> Signature:
        if tensor.is_nested or tensor.is_sparse or tensor.is_meta:
            return ("Tensor", tensor.dtype, None, None, ())
        if tensor.is_floating_point():
            summed = tensor if tensor.element_size() > 1 else tensor.float()
            self.suspicious |= not math.isfinite(summed.sum().item())
        return ("Tensor", tensor.dtype, tuple(tensor.shape), None, ())

    def _ndarray(self, array: Any, depth: int) -> Signature:
        kind = array.dtype.kind
        if kind in "fc":
            self.suspicious |= not sys.modules["numpy"].isfinite(array).all()
        return ("ndarray", "str" if kind in "US" else array.dtype, array.shape, None, ())

    def _image(self, image: Any, depth: int) -> Signature:
        image.load()  # Pillow has read only the header so far
        return ("PIL image", image.mode, image.size[::-1], None, ())

    def _float(self, number: Any, depth: int) -> Signature:
        self.suspicious |= not math.isfinite(number)
        return _NUMBER

    def _mapping(self, mapping: Any, depth: int) -> Signature:
        return self._named("dict", [(values.key_step(k), v) for k, v in mapping.items()], depth)

    def _record(self, record: Any, depth: int) -> Signature:
        return self._named(type(record).__name__, values.parts(record) or [], depth)

    def _named(self, name: str, parts: list[tuple[str, Any]], depth: int) -> Signature:
        if depth > _MAX_DEPTH:
            return (name, None, None, None, ())
        fields = tuple([(step, self.sign(item, depth + 1)) for step, item in parts])
        if len(fields) > _MAX_KEYS:
            return (name, None, None, None, ())
        return (name, None, None, tuple(sorted([step for step, _ in fields])), fields)

    def _sequence(self, items: Any, depth: int) -> Signature:
        fields: list[Signature] = []
        is_long = len(items) > _POSITIONS
        if is_long and set(map(type, items)) <= {int, float, bool}:
            self.suspicious |= not math.isfinite(sum(items))
        elif depth <= _MAX_DEPTH:
            fields = [self.sign(item, depth + 1) for item in items]
        steps = [("[*]", f) for f in set(fields)] if is_long else list(enumerate(fields))
        return ("sequence", None, (len(items),), None, tuple(steps))


def _is_float(value: Any) -> bool:
    return isinstance(value, float) or (values.is_numpy_scalar(value) and value.dtype.kind == "f")


def fields_of(signature: Signature, path: str = "sample") -> Iterator[Field]:
    name, dtype, shape, keys, children = signature
    yield Field(
        path, name, None if dtype is None else str(dtype).replace("torch.", ""), shape, keys
    )
    for step, child in children:
        yield from fields_of(child, path + (f"[{step}]" if isinstance(step, int) else step))


def non_finite(sample: Any) -> list[tuple[str, str]]:
    """The fields with such values: "NaN" or "Inf", and the path. A list's items count as one."""
    found = []
    for path, leaf in values.leaves(sample, "sample", limit=None):
        leaf = leaf.numpy() if values.is_paddle_tensor(leaf) else leaf
        if values.is_tensor(leaf) and leaf.is_floating_point() and not leaf.is_sparse:
            has_nan, has_inf = leaf.isnan().any(), leaf.isinf().any()
        elif values.is_ndarray(leaf) and leaf.dtype.kind in "fc":
            numpy = sys.modules["numpy"]
            has_nan, has_inf = numpy.isnan(leaf).any(), numpy.isinf(leaf).any()
        elif _is_float(leaf):
            has_nan, has_inf = math.isnan(leaf), math.isinf(leaf)
        else:
            continue
        if has_nan or has_inf:
            found.append(("NaN" if has_nan else "Inf", _ITEM.sub("[*]", path)))
    return list(dict.fromkeys(found))[:_MAX_KEYS]
