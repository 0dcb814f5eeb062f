"""Mixed precision: the CPU's autocast, with the rules in which CUDA's differs from it."""

from __future__ import annotations

import sys
import traceback
from typing import Any

import torch

from ....core import frames
from ....core.patching import Call, wrap
from ..dispatch.low_precision import LOW, converted
from . import marks

# CUDA's autocast computes these in float32, where the CPU's keeps the input's type.
_IN_FLOAT32_NAMES = (
    "acos asin cosh sinh tan erfinv exp expm1 log log10 log2 log1p reciprocal rsqrt pow __pow__ "
    "__rpow__ __rtruediv__ __rdiv__ softplus softmax softmin log_softmax logsumexp sum prod "
    "cumsum cumprod norm linalg_vector_norm linalg_matrix_norm normalize renorm layer_norm "
    "group_norm cosine_similarity pdist interpolate"
)
_IN_FLOAT32 = set(_IN_FLOAT32_NAMES.split())
_asked_for_the_cpu: list[bool] = []
# Before torch 2.4, each kind of device has functions of its own.
_dtype_of: Any = getattr(torch, "get_autocast_dtype", lambda kind: torch.get_autocast_cpu_dtype())


def is_on() -> bool:
    return bool(torch._C._is_any_autocast_enabled())


def is_for_device() -> bool:
    return is_on() and not _asked_for_the_cpu


def type_of(tensor: Any) -> Any:
    """As a kernel that autocast runs in low precision gets it."""
    return _dtype_of("cpu") if is_on() and tensor.dtype is not torch.float64 else tensor.dtype


def as_on_device(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    if name not in _IN_FLOAT32 or kwargs.get("dtype") is not None or "out" in kwargs:
        return args
    is_typed = any(isinstance(value, torch.dtype) for value in args)
    return args if is_typed else converted(args, LOW, torch.float32)


def turned_off() -> Any:
    return torch._C._DisableAutocast()


def _callers_file() -> str:
    running = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return next(frame for frame in running if not frames.is_own(frame)).f_code.co_filename


def _init(real: Call, self: Any, device_type: str, *args: Any, **kwargs: Any) -> None:
    kwargs.update(zip(("dtype", "enabled", "cache_enabled"), args))
    if marks.named_by(device_type) is not None:
        inherited = _dtype_of("cpu") if is_on() else torch.float16
        device_type, kwargs["dtype"] = "cpu", kwargs.get("dtype") or inherited
        if kwargs["dtype"] not in LOW:  # a way of turning it off, which only CUDA's takes
            kwargs.update(dtype=None, enabled=False)
    elif kwargs.get("enabled", True) and not marks.is_torch_file(_callers_file()):
        _asked_for_the_cpu[:] = [True]
    real(self, device_type, **kwargs)


def _device_dtype(real: Call, *args: Any) -> Any:
    is_devices = not args or marks.named_by(args[0]) is not None
    return _dtype_of("cpu") if is_devices and is_on() else real(*args)


def _is_enabled(real: Call, *args: Any) -> Any:
    return real(*args) if args and marks.named_by(args[0]) is None else is_on()


PATCHES = [
    wrap("torch", "autocast.__init__", _init),
    wrap("torch", "is_autocast_enabled", _is_enabled),
    wrap("torch", "get_autocast_dtype", _device_dtype),
    wrap("torch", "get_autocast_gpu_dtype", _device_dtype),
]
