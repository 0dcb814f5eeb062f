"""What torch's schemas say of an operator, and the tensors among its arguments."""

from __future__ import annotations

import functools
from typing import Any

import torch

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
# Their schemas do not say that they return views, or only change what a tensor refers to.
_VIEWS = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "set_", "resize_"}
_NUMBERS = {bool: torch.bool, int: torch.int64, float: torch.float64}
_COLLECTIVES = ("c10d", "_c10d_functional", "_c10d_functional_autograd", "_dtensor")
# A tensor with more elements than this is heavy. Masks and indexes decide shapes and are cheap to
# compute, so they get more. A copy of a whole storage comes as bytes.
HEAVY, _HEAVY_INDEXES = 1 << 16, 1 << 22


class Operator:
    def __init__(self, func: Any) -> None:
        schema = func._schema
        self.func = func
        self.namespace, _, self.name = str(schema.name).partition("::")
        self.argument_names = [argument.name for argument in schema.arguments]
        self._written = [a.name for a in schema.arguments if a.alias_info and a.alias_info.is_write]
        takes_numbers = torch._C._should_allow_numbers_as_tensors(self.name)
        positions = (n for n, a in enumerate(schema.arguments) if str(a.type) == "Tensor")
        self._tensors_only = [] if takes_numbers else list(positions)
        self.only_checks = not (schema.returns or self._written)
        aliases = [result.alias_info for result in schema.returns]
        self.is_collective = self.namespace in _COLLECTIVES and self.name != "wait_tensor"
        returns_tensors = any("Tensor" in str(result.type) for result in schema.returns)
        self.computes = self.is_collective or not (
            self.name in (*_VIEWS, "wait_tensor", "_wrap_tensor_autograd")
            or torch.Tag.inplace_view in func.tags
            or any(alias is not None and not alias.is_write for alias in aliases)
            or not (returns_tensors or self._written)
        )
        self.is_in_place = bool(self._written) and "out" not in self._written
        self.is_pointwise = torch.Tag.pointwise in func.tags
        self.draws = torch.Tag.nondeterministic_seeded in func.tags
        # It takes only a shape or a type from its tensor.
        self.ignores_values = self.name.startswith("new_") or self.name.endswith("_like")
        has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, func.name())
        # Autograd takes these apart, so they arrive whole only in inference mode.
        self.is_composite = (
            torch._C._dispatch_has_kernel(func.name())
            and has_kernel("CompositeImplicitAutograd")
            and not has_kernel("CPU")
        )

    def call(self, /, *args: Any, **kwargs: Any) -> Any:
        """Not through torch's Python wrapper, whose frame would show in the job's stacks."""
        for position in self._tensors_only:
            # torch hands a mode its own constant tensors as numbers, and does not take them back.
            if position < len(args) and (dtype := _NUMBERS.get(type(args[position]))):
                tensor = torch.scalar_tensor(args[position], dtype=dtype)
                args = (*args[:position], tensor, *args[position + 1 :])
        return self.func._op(*args, **kwargs)

    def named(self, args: Args, kwargs: Kwargs) -> Kwargs:
        return {**dict(zip(self.argument_names, args)), **kwargs}

    def written(self, args: Args, kwargs: Kwargs) -> list[Any]:
        if not self._written:
            return []
        given = self.named(args, kwargs)
        return tensors_in([given.get(name) for name in self._written])


operator_of = functools.cache(Operator)


def tensors_in(items: Any) -> list[Any]:
    found = []
    for item in items:
        if isinstance(item, torch.Tensor):
            found.append(item)
        elif isinstance(item, (list, tuple)) and item and type(item[0]) is not int:
            found += tensors_in(item)
    return found


def is_dense(tensor: Any) -> bool:
    """Whether it has one storage in this process's memory."""
    is_plain = tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized)
    return is_plain and tensor.is_cpu and not tensor._is_zerotensor()


def is_heavy_as(count: int, dtype: Any) -> bool:
    holds_values = dtype.is_floating_point or dtype.is_complex or dtype is torch.uint8
    return count > (HEAVY if holds_values else _HEAVY_INDEXES)


def is_heavy(tensor: Any) -> bool:
    count = tensor.numel()
    return count > HEAVY and is_heavy_as(count, tensor.dtype)
