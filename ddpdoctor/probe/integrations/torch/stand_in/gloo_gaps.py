"""Calls that NCCL takes and gloo does not, put into a form that gloo takes."""

from __future__ import annotations

import inspect
from typing import Any

import torch

from ....core import patching
from ....core.patching import Call, replace, wrap
from ....core.process import process
from .. import backends

_DIST, _C10D = "torch.distributed", "torch.distributed.distributed_c10d"
INTO_ONE_TENSOR = (
    "all_gather_into_tensor all_gather_single reduce_scatter_tensor reduce_scatter_single"
)
_REDUCING = "all_reduce reduce reduce_scatter reduce_scatter_tensor reduce_scatter_single"


def _flattened(real: Call, /, *args: Any, **kwargs: Any) -> Any:
    """NCCL takes any shapes with the right number of elements; gloo is stricter."""
    names = [
        name for name in ("output_tensor", "output", "input_tensor", "input") if name in kwargs
    ]
    kwargs.update({name: kwargs[name].view(-1) for name in names})
    return real(*(tensor.reshape(-1) for tensor in args[:2]), *args[2:], **kwargs)


def _averaging(original: Call) -> Call:
    """NCCL averages any type. gloo takes no integers, and in older versions nothing."""
    dist, signature = torch.distributed, inspect.signature(original)

    def call(real: Call, /, *args: Any, **kwargs: Any) -> Any:
        if not any(value is dist.ReduceOp.AVG for value in (*args, *kwargs.values())):
            return real(*args, **kwargs)
        arguments = signature.bind(*args, **kwargs).arguments
        result, group = next(iter(arguments.values())), arguments.get("group")
        is_native = result.is_floating_point() and torch.__version__ >= (2, 13)
        if is_native or process.plan.makes_up_peers or not backends.serves_devices(group):
            return real(*args, **kwargs)
        work = real(**{**arguments, "op": dist.ReduceOp.SUM})
        if work is not None:
            work.wait()
        rounding = None if result.is_floating_point() else "trunc"
        result.detach().div_(dist.get_world_size(group), rounding_mode=rounding)
        return work

    return patching.wrapping(original, call)


def _gather_any_shapes(
    real: Call, /, tensor_list: Any, tensor: Any, group: Any = None, *rest: Any, **options: Any
) -> Any:
    """NCCL needs only the rank's own place in the list to have its number of elements."""
    is_alike = all(part.shape == tensor.shape for part in tensor_list)
    if is_alike or not backends.serves_devices(group):
        return real(tensor_list, tensor, group, *rest, **options)
    sizes, place = [part.numel() for part in tensor_list], torch.distributed.get_rank(group)
    if sizes[place : place + 1] != [tensor.numel()]:
        return real(tensor_list, tensor, group, *rest, **options)
    own, *padded = (tensor.new_zeros(max(sizes)) for _ in range(1 + len(sizes)))
    own[: tensor.numel()] = tensor.detach().reshape(-1)
    work = real(padded, own, group, *rest, **options)
    if work is not None:
        work.wait()
    for part, received in zip(tensor_list, padded):
        part.detach().copy_(received[: part.numel()].view(part.shape))
    return work


PATCHES = [
    *(wrap(_C10D, name, _flattened, also_in=_DIST) for name in INTO_ONE_TENSOR.split()),
    *(replace(_C10D, name, _averaging, also_in=_DIST) for name in _REDUCING.split()),
    wrap(_C10D, "all_gather", _gather_any_shapes, also_in=_DIST),
]
