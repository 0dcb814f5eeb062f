"""Give attention the memory of the kernel that a GPU would choose: fused, or the plain math."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn import functional

from ....core.patching import Call, wrap
from ....introspect import values
from ..dispatch import doing
from ..dispatch.low_precision import LOW
from . import autocast
from .computing import Args, Kwargs, compute, mark_of

_NAMES = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
_WIDEST_FLASH_HEAD = 256
_plain = functional.scaled_dot_product_attention
_switches = torch.backends.cuda
_job_allows = {"math": True}


def _allow_math(real: Call, is_enabled: bool) -> None:
    """A job that asks for flash attention turns off the one kernel that the CPU always has."""
    _job_allows["math"] = is_enabled
    real(True)


def _is_fused_on_gpu(query: Any, key: Any, value: Any, mask: Any) -> bool:
    """As an A100 decides."""
    dtype, width = autocast.type_of(query), query.shape[-1]
    if query.dim() != 4 or query.is_nested or dtype is torch.float64:
        return False
    fits_flash = dtype in LOW and mask is None and value.shape[-1] == width <= _WIDEST_FLASH_HEAD
    fits_efficient = query.shape[1] == key.shape[1] and width % (8 if dtype in LOW else 4) == 0
    return bool(
        (fits_flash and _switches.flash_sdp_enabled())
        or (fits_efficient and _switches.mem_efficient_sdp_enabled())
        or not _job_allows["math"]
    )


@contextlib.contextmanager
def _cpus_fused_kernel(is_enabled: bool) -> Iterator[None]:
    before = _switches.flash_sdp_enabled()
    _switches.enable_flash_sdp(is_enabled)
    try:
        yield
    finally:
        _switches.enable_flash_sdp(before)


class _Recomputed(torch.autograd.Function):  # type: ignore[misc]
    """For what the CPU's fused kernel does not take. Like a GPU's, it keeps no matrix of scores."""

    @staticmethod
    def forward(ctx: Any, options: Kwargs, *tensors: Any) -> Any:
        ctx.options = options
        ctx.save_for_backward(*tensors)
        with doing.meanwhile(is_uncounted=True):
            output = _plain(*tensors, **options)
        return output.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> Any:
        needs = ctx.needs_input_grad[1:]
        saved = ctx.saved_tensors
        with doing.meanwhile(is_uncounted=True), torch.enable_grad(), values.unobserved():
            tensors = [t.detach().requires_grad_() if n else t for t, n in zip(saved, needs)]
            wanted = [tensor for tensor, is_needed in zip(tensors, needs) if is_needed]
            found = iter(torch.autograd.grad(_plain(*tensors, **ctx.options), wanted, gradient))
        return None, *(next(found).clone() if is_needed else None for is_needed in needs)


@functools.wraps(_plain)
def _recomputed(*tensors: Any, **options: Any) -> Any:
    cast = [
        t.to(autocast.type_of(t)) if t is not None and t.is_floating_point() else t for t in tensors
    ]
    return _Recomputed.apply(options, *cast)


def scaled_dot_product(func: Call, args: Args, kwargs: Kwargs, caller: Any) -> Any:
    options = {**dict(zip(_NAMES, args)), **kwargs}
    query, _, value, mask = tensors = tuple(options.pop(name, None) for name in _NAMES[:4])
    if type(query).__name__ == "DTensor":  # it cannot shard the CPU's fused kernel
        from torch.distributed.tensor.experimental import implicit_replication

        with _cpus_fused_kernel(False), implicit_replication():  # that makes a plain mask
            return compute(func, args, kwargs)
    is_whole = len(args) <= len(_NAMES) and all(map(torch.is_tensor, tensors[:3]))
    if not is_whole or mark_of(query) is None:
        return compute(func, args, kwargs)
    if not _is_fused_on_gpu(*tensors):
        with _cpus_fused_kernel(False):
            return compute(func, args, kwargs)
    options["dropout_p"] = 0.0  # with it, the CPU would keep the scores
    is_beyond_cpu = value.shape[-1] != query.shape[-1] or (mask is not None and mask.requires_grad)
    with _cpus_fused_kernel(True):
        return compute(_recomputed if is_beyond_cpu else func, tensors, options)


def multi_head(func: Call, args: Args, kwargs: Kwargs, caller: Any) -> Any:
    """It calls the function above where the stand-in does not see that."""
    given = inspect.signature(func).bind(*args, **kwargs)
    may_fuse = _switches.flash_sdp_enabled() or _switches.mem_efficient_sdp_enabled()
    if may_fuse and not given.arguments.get("need_weights", True):
        given.arguments["dropout_p"] = 0.0
    with _cpus_fused_kernel(may_fuse):
        return compute(func, given.args, given.kwargs)


PATCHES = [wrap("torch._C", "_set_sdp_use_math", _allow_math)]
