"""The values that a skipped kernel's results get. They are the same on every rank.

Numbers are finite, positive and unequal, so that logarithms, metrics and rankings work. Indexes are
valid and spread out, so that each class is predicted and each expert is chosen.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes as _without_modes

from ....core.patching import Call, wrap
from ....core.process import process
from ....introspect import values
from ....training.counters import counters
from ..dispatch.operators import HEAVY, Args, Kwargs, Operator, is_dense, is_heavy, is_heavy_as
from . import storages
from .outlines import Result

_TYPICAL, _HOPEFUL = 0.5, 0.001
_TRUTH, _IS_FILLED = "_shape_only_truth", "_shape_only_filled"
# A prime, so that rows differ whatever their length.
_PERIOD = 65521
# In all: a job may take histograms of all its weights.
_MOST_FILLED = 256 << 20
_filled: list[int] = []
# Beyond so many, the positions that `nonzero` and `sort` return are left at 0.
MOST_POSITIONS = 1 << 20
# The integers that they return are positions along `dim`.
_CHOOSING = {
    "argmax", "argmin", "max", "min", "topk", "sort", "kthvalue", "median", "mode", "multinomial",
}  # fmt: skip


@functools.cache
def _numbers() -> Any:
    generator = torch._C.Generator().manual_seed(int(process.plan.is_hopeful))
    return torch.rand(HEAVY, generator=generator, dtype=torch.float32) / 2 + _TYPICAL / 2


def _falling() -> float:
    """A loss falls with the steps, so that the job comes to save its best model."""
    return (1 + 1 / (1 + counters.steps / 10)) / 2


def _typical_element(tensor: Any) -> Any:
    if storages.state(tensor) != storages.HOLLOW and tensor.numel():
        return tensor[(0,) * tensor.dim()]
    value = _truth_of(tensor) if tensor.dtype is torch.bool else _TYPICAL
    return torch.full((), value).to(tensor.dtype)


def _truth_of(mask: Any) -> bool:
    return bool(getattr(mask.untyped_storage(), _TRUTH, False))


def _truth(operator: Operator, args: Args, kwargs: Kwargs, inputs: list[Any]) -> bool:
    """A mask is the same throughout: what the kernel makes of one element of each input."""
    try:
        if operator.is_pointwise or operator.ignores_values:
            single = [_typical_element(a) if isinstance(a, torch.Tensor) else a for a in args]
            return bool(operator.call(*single, **kwargs).all())
        return bool(_typical_element(inputs[0]))
    except Exception:
        return False


def _positions(operator: Operator, args: Args, kwargs: Kwargs, shape: tuple[int, ...]) -> Any:
    source, dim = args[0], operator.named(args, kwargs).get("dim")
    if dim is None:
        dim = None if operator.name.startswith("arg") else -1
    choices = source.numel() if dim is None else source.shape[dim]
    positions = torch.arange(math.prod(shape))
    positions = positions % choices if len(positions) > choices else positions
    if dim is None or len(shape) != source.dim():
        return positions.view(shape)
    lengths = list(shape)
    lengths.append(lengths.pop(dim))
    return positions.view(lengths).movedim(-1, dim)


def result(operator: Operator, args: Args, kwargs: Kwargs, inputs: list[Any], like: Result) -> Any:
    count, dtype = math.prod(like.shape), like.dtype
    is_true = dtype is torch.bool and _truth(operator, args, kwargs, inputs)
    is_choice = dtype is torch.int64 and operator.name in _CHOOSING
    is_choice &= operator.name != "sort" or count <= MOST_POSITIONS
    if is_heavy_as(count, dtype) or (count > HEAVY and not (is_true or is_choice)):
        storage = storages.new_hollow(like.size)
        setattr(storage, _TRUTH, is_true)
        return torch.empty(0, dtype=dtype).set_(storage, 0, like.shape, like.strides)
    tensor = torch.empty_strided(like.shape, like.strides, dtype=dtype)
    if is_choice and count:
        tensor.copy_(_positions(operator, args, kwargs, like.shape))
    elif dtype.is_floating_point and count > 1 and 0 not in like.strides:
        tensor.copy_(_numbers()[:count].view(like.shape))
    elif dtype.is_floating_point:
        tensor.fill_(_falling() * (_HOPEFUL if process.plan.is_hopeful else _TYPICAL))
    elif operator.name == "sum" and inputs[0].dtype is torch.bool and count:
        tensor.fill_(int(_typical_element(inputs[0])) * inputs[0].numel() // count)
    else:
        tensor.fill_(is_true)
    storages.set_state(tensor.untyped_storage(), storages.MADE_UP)
    return tensor


def is_true_throughout(mask: Any) -> bool:
    return mask.dtype is torch.bool and _truth_of(mask)


def write_out(mask: Any) -> None:
    """A real kernel is about to read it."""
    if is_true_throughout(mask):
        mask.untyped_storage().fill_(1)
        setattr(mask.untyped_storage(), _TRUTH, False)
        storages.set_state(mask.untyped_storage(), storages.MADE_UP)


def write_out_for_reader(tensor: Any) -> None:
    """It is about to become an array. Zeros there would turn into NaN when they are normalised."""
    storage = tensor.untyped_storage()
    write_out(tensor)
    is_due = storages.state_of(storage) == storages.HOLLOW and not hasattr(storage, _IS_FILLED)
    if (
        not is_due
        or not tensor.is_floating_point()
        or sum(_filled) + storage.nbytes() > _MOST_FILLED
    ):
        return
    _filled.append(storage.nbytes())
    setattr(storage, _IS_FILLED, True)
    with _without_modes():
        for piece in torch.empty(0, dtype=tensor.dtype).set_(storage).split(_PERIOD):
            piece.copy_(_numbers()[: len(piece)])


def _leave_uninitialised(real: Call, tensor: Any, /, *args: Any, **kwargs: Any) -> Any:
    """It draws again until all values are within its bounds, which made-up ones may never be."""
    with values.unobserved():
        local = getattr(tensor, "_local_tensor", tensor)
        if process.plan.shape_only and is_dense(local) and is_heavy(local):
            storages.hollow_out(local)
            return tensor
    with _without_modes():  # or the run might turn shape-only half-way
        return real(tensor, *args, **kwargs)


def correct(operator: Operator, inputs: list[Any], computed: Any) -> None:
    """What a real kernel made of made-up values must not look like a training that has failed."""
    is_hopeful, is_single = process.plan.is_hopeful, computed.numel() == 1
    if computed.dtype in (torch.float32, torch.float64, torch.float16, torch.bfloat16):
        if is_single and "loss" in operator.name and "backward" not in operator.name:
            (computed.fill_(_HOPEFUL) if is_hopeful else computed).mul_(_falling())
        if 0 not in computed.stride():
            endless = _TYPICAL if is_single else math.inf
            computed.nan_to_num_(_TYPICAL, endless, -endless)
    elif is_hopeful and operator.name == "eq" and len(inputs) == 2:
        is_against_labels = min(map(storages.state, inputs)) == storages.REAL
        if is_against_labels and inputs[0].shape == inputs[1].shape:
            computed.fill_(True)


PATCHES = [wrap("torch", "nn.init._no_grad_trunc_normal_", _leave_uninitialised)]
