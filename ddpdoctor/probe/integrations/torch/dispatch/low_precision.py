"""Run a kernel for real. Most CPUs multiply half-precision matrices a hundred times slower."""

from __future__ import annotations

from typing import Any

import torch

from .operators import Args, Kwargs, Operator

LOW = (torch.float16, torch.bfloat16)
MULTIPLYING = {"mm", "addmm", "bmm", "baddbmm", "convolution", "convolution_backward"}


def converted(value: Any, old: tuple[Any, ...], new: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(converted(item, old, new) for item in value)
    if type(value) is dict:
        return {name: converted(item, old, new) for name, item in value.items()}
    return value.to(new) if isinstance(value, torch.Tensor) and value.dtype in old else value


def _into_other_type(operator: Operator, given: Kwargs) -> Any:
    """Only a GPU has the products that take `out_dtype`."""
    dtype, out = given.pop("out_dtype"), given.pop("out", None)
    factors = [given.pop(name).float() for name in list(given) if torch.is_tensor(given[name])]
    product = getattr(torch, operator.name)(*factors, **given).to(dtype)
    return product if out is None else out.resize_(product.shape).copy_(product)


def run(operator: Operator, args: Args, kwargs: Kwargs, inputs: list[Any]) -> Any:
    if operator.name in MULTIPLYING and "out_dtype" in operator.argument_names:
        return _into_other_type(operator, operator.named(args, kwargs))
    if operator.name in MULTIPLYING and "out" not in kwargs:
        low = inputs[0].dtype
        if low in LOW and all(tensor.dtype is low for tensor in inputs):
            result = operator.call(*converted(args, LOW, torch.float32), **kwargs)
            return converted(result, (torch.float32,), low)
    return operator.call(*args, **kwargs)
