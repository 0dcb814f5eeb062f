"""Reduce a sample to its structure, and notice NaN and Inf on the way. Runs for every sample."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from ..introspect import value_types, values
from ..introspect.value_types import Summary

# (type, dtype, shape, keys, fields), nested and hashable.
Signature = tuple[Any, ...]
_NUMBER: Signature = ("number", None, None, None, ())
# A flag has a part that is named after its value, so that a rare value counts as a rare form.
_FLAGS = [("number", None, None, None, ((f" is {value}", _NUMBER),)) for value in (False, True)]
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
        known = value_types.array_type(value) or value_types.image_type(value)
        if known is not None:
            return functools.partial(self._summarised, known.summarise)
        if values.number_type(value) is float:
            return self._float
        if values.number_type(value) is bool:
            return lambda value, depth: _FLAGS[bool(value)]
        if values.number_type(value) is not None:
            return lambda value, depth: _NUMBER
        if isinstance(value, Mapping):
            return self._mapping
        if isinstance(value, (list, tuple)):
            return self._sequence
        if values.parts(value):
            return self._record
        name = "str" if isinstance(value, str) else values.look(value)
        return lambda value, depth: (name, None, None, None, ())

    def _summarised(self, summarise: Callable[[Any], Summary], value: Any, depth: int) -> Signature:
        name, dtype, shape, may_be_non_finite = summarise(value)
        self.suspicious |= may_be_non_finite
        is_flag = shape == () and str(dtype).endswith("bool")
        return (name, dtype, shape, None, _FLAGS[bool(value)][4] if is_flag else ())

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


def fields_of(signature: Signature, path: str = "sample") -> Iterator[Field]:
    name, dtype, shape, keys, children = signature
    yield Field(path, name, None if dtype is None else str(dtype).rpartition(".")[2], shape, keys)
    for step, child in children:
        yield from fields_of(child, path + (f"[{step}]" if isinstance(step, int) else step))


def non_finite(sample: Any) -> list[tuple[str, str]]:
    """The fields with such values: "NaN" or "Inf", and the path. A list's items count as one."""
    found = []
    for path, leaf in values.leaves(sample, "sample", limit=None):
        if (array := value_types.array_type(leaf)) is not None:
            has_nan, has_inf = array.non_finite(leaf)
        elif values.number_type(leaf) is float:
            has_nan, has_inf = math.isnan(leaf), math.isinf(leaf)
        else:
            continue
        if has_nan or has_inf:
            found.append(("NaN" if has_nan else "Inf", _ITEM.sub("[*]", path)))
    return list(dict.fromkeys(found))[:_MAX_KEYS]
