"""The shapes and types of a kernel's results, from its meta kernel."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ..dispatch.operators import Args, Kwargs, Operator, is_heavy_as, tensors_in

_MOST_REMEMBERED = 50_000
_META = torch.device("meta")


class Result(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: Any
    size: int
    # Its position among the call's tensors, if it is one of them.
    argument: int | None


class Outline:
    def __init__(self, returned: Any, arguments: list[Any]) -> None:
        positions = {id(tensor): position for position, tensor in enumerate(arguments)}
        self._new: list[Result] = []

        def describe(tensor: Any) -> Result:
            size, position = tensor.untyped_storage().nbytes(), positions.get(id(tensor))
            if tensor.numel():  # a meta kernel may return a view of something larger
                last = sum((n - 1) * stride for n, stride in zip(tensor.shape, tensor.stride()))
                size = (last + 1) * tensor.element_size()
            result = Result(tuple(tensor.shape), tensor.stride(), tensor.dtype, size, position)
            self._new += [result] * (position is None)
            return result

        self._returned = _replaced(returned, torch.Tensor, describe)
        self.new_bytes = sum(result.size for result in self._new)
        self.is_heavy = any(is_heavy_as(math.prod(r.shape), r.dtype) for r in self._new)

    def build(self, make: Callable[[Result], Any]) -> Any:
        return _replaced(self._returned, Result, make)


def _replaced(value: Any, cls: type, change: Callable[[Any], Any]) -> Any:
    if isinstance(value, cls):
        return change(value)
    if isinstance(value, (list, tuple)):
        items = [_replaced(item, cls, change) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return value


def _key(value: Any, floats_matter: bool) -> Any:
    cls = type(value)
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride(), value.dtype
    if cls is list or cls is tuple:
        return tuple([_key(item, floats_matter) for item in value])
    if cls is int or cls is str or cls is torch.dtype or cls is torch.memory_format:
        return value
    return (cls, value) if cls is bool or (cls is float and floats_matter) else cls


def _on_meta(tensor: Any) -> Any:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=_META)


def _work_out(operator: Operator, args: Args, kwargs: Kwargs) -> Outline | None:
    args = _replaced(args, torch.Tensor, _on_meta)
    kwargs = {name: _replaced(value, torch.Tensor, _on_meta) for name, value in kwargs.items()}
    kwargs.update({"generator": None} if "generator" in kwargs else {})
    if "device" in operator.argument_names[len(args) :]:
        kwargs["device"] = _META
    try:
        returned = operator.call(*args, **kwargs)
        return Outline(returned, tensors_in((*args, *kwargs.values())))
    except Exception:
        return None


_known: dict[Any, Outline | None] = {}


def of(operator: Operator, args: Args, kwargs: Kwargs) -> Outline | None:
    """None if the call is wrong, has no meta kernel, or has a shape that depends on values."""
    # An optimizer's factors are new in each step, but a scale for upsampling decides a shape.
    floats_matter = not (
        operator.is_pointwise or operator.is_in_place or operator.name.startswith("_foreach")
    )
    given = _key([args, [*kwargs.values()]], floats_matter)
    key = operator, given, *kwargs, torch.get_default_dtype()
    if key not in _known:
        if len(_known) > _MOST_REMEMBERED:
            _known.clear()
        _known[key] = _work_out(operator, args, kwargs)
    return _known[key]


def asked_elements(args: Args) -> int:
    """Of a factory such as `randn`, which takes the shape as its only list."""
    return next((math.prod(value) for value in args if isinstance(value, (list, tuple))), 0)
