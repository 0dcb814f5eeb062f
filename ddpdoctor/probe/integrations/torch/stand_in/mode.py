"""The stand-in's function mode: every torch call runs on the CPU, and its results are marked."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import torch
import torch.utils._device

from ....core.patching import Call, wrap
from ....core.process import process
from ....devices.context import context
from . import attention, computing, marks, questions, transfers
from .computing import Args, Kwargs, Tensor


class _Mode(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    def __torch_function__(
        self, func: Call, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        special = _SPECIAL.get(func)
        if special is not None:
            return special(func, args, kwargs or {}, sys._getframe(1))
        if kwargs and ("device" in kwargs or "pin_memory" in kwargs):
            return transfers.make(func, args, kwargs, sys._getframe(1))
        if not context.opened and process.is_worker:
            return func(*args, **(kwargs or {}))
        return computing.compute(func, args, kwargs or {})


_MODE = _Mode()


def is_on() -> bool:
    return _MODE in torch.overrides._get_current_function_mode_stack()


def turn_on() -> None:
    """For this thread."""
    if not is_on():
        torch._C._push_on_torch_function_stack(_MODE)


def turn_off() -> None:
    stack = torch.overrides._get_current_function_mode_stack()
    for _ in stack:
        torch._C._pop_torch_function_stack()
    for other in stack:
        if other is not _MODE:
            torch._C._push_on_torch_function_stack(other)


@contextlib.contextmanager
def active() -> Iterator[None]:
    """torch suspends a mode while the mode handles a call, such as `backward`."""
    with contextlib.nullcontext() if is_on() else _MODE:
        yield


@contextlib.contextmanager
def in_trial() -> Iterator[None]:
    """A slow forward pass is stopped where it stands, which may be where all modes are off."""
    with getattr(torch._C, "_EnableTorchFunction", contextlib.nullcontext)(), active():
        yield


def _cuda(func: Call, args: Args, kwargs: Kwargs, caller: Any) -> Any:
    if marks.named_by("cuda") is None:
        return func(*args, **kwargs)
    with active():
        return transfers.move(*args, **kwargs)


_SPECIAL: dict[Any, Call] = {
    Tensor.to: transfers.to,
    Tensor.type_as: transfers.to,
    Tensor.cuda: _cuda,
    Tensor.cpu: transfers.to_cpu,
    Tensor.type: transfers.retype,
    Tensor.device.__get__: questions.device_asked,
    Tensor.is_cuda.__get__: questions.answering(lambda device: marks.named_by("cuda") is not None),
    Tensor.is_cpu.__get__: questions.answering(lambda device: False),
    Tensor.get_device: questions.answering(lambda device: device.index),
    Tensor.grad.__get__: computing.gradient,
    torch.histc: computing.histogram,
    Tensor.histc: computing.histogram,
    torch._pack_padded_sequence: computing.pack,
    torch._pad_packed_sequence: computing.pack,
    torch.nn.functional.scaled_dot_product_attention: attention.scaled_dot_product,
    torch.nn.functional.multi_head_attention_forward: attention.multi_head,
    Tensor.numpy: questions.to_numpy,
    Tensor.__array__: questions.to_numpy,
    Tensor.pin_memory: transfers.pin,
    torch.device: questions.parsing,
    torch._C._nn._parse_to: questions.parsing,
}


def _with_mode(real: Call, *args: Any, **kwargs: Any) -> Any:
    with active():
        return real(*args, **kwargs)


def _default_device(real: Call, self: Any, func: Call, types: Any, *rest: Any) -> Any:
    """`set_default_device` is a mode below ours, and would add its device after we had looked."""
    args, kwargs = (*rest, None, None)[:2]
    is_constructor = func in torch.utils._device._device_constructors()
    if is_constructor and (kwargs or {}).get("device") is None:
        return transfers.make(
            func, args or (), {**(kwargs or {}), "device": self.device}, sys._getframe()
        )
    return real(self, func, types, *rest)


PATCHES = [
    # Modes are per thread, and the backward pass may run in another.
    wrap("torch", "autograd._engine_run_backward", _with_mode),
    wrap("threading", "Thread._bootstrap_inner", _with_mode),
    wrap("torch.utils._device", "DeviceContext.__torch_function__", _default_device),
]
