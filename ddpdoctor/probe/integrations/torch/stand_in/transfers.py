"""Calls that move a tensor, or make one on a device that they name."""

from __future__ import annotations

from typing import Any

import torch

from ....core.patching import Call
from ....devices.context import context, rule_error
from ..dispatch import doing
from . import api, host, marks
from .computing import TORCHS_MODULES, Args, Kwargs, Tensor, compute, mark_of
from .questions import is_torch, note_if_lost


def _placed(result: Any, source: Any, device: Any) -> Any:
    """Put what was made on the CPU onto `device`, or leave it there for None."""
    if not isinstance(result, Tensor) or mark_of(result) == device:
        return result
    if marks.storage_of(result) is None:
        # A lazy parameter is later made where its `data` is.
        if isinstance(result, torch.nn.parameter.UninitializedTensorMixin):
            marks.write(marks.storage_of(result.data), device)
        return result
    is_view = source is not None and (
        not isinstance(source, Tensor) or marks.storage_of(result) is marks.storage_of(source)
    )
    if is_view:
        with doing.meanwhile(on_device=device is not None):
            result = result.clone()
    marks.write(marks.storage_of(result), device)
    return result


def _left_on_host(result: Any, source: Any, is_certain: bool) -> Any:
    if isinstance(result, Tensor):
        is_tensor = isinstance(source, Tensor)
        origin = host.origin_of(source) if is_tensor else None
        if is_certain:
            host.note(result, origin or host.here())
        elif origin is not None:  # on real hardware it may have moved
            host.forget(result)
    return result


def _note_transfer(source: Any, device: Any) -> None:
    if isinstance(source, Tensor) and mark_of(source) is not None:
        context.use(source)
    api.note_named(device)


def make(func: Call, args: Args, kwargs: Kwargs, caller: Any) -> Any:
    """A call with `device=` or `pin_memory=`."""
    if kwargs.get("pin_memory"):
        context.use()
        kwargs = {**kwargs, "pin_memory": False}
    name = kwargs.get("device")
    if name is None:
        return compute(func, args, kwargs)
    device = marks.named_by(name)
    source = args[0] if args else kwargs.get("data")
    _note_transfer(source, device)
    with doing.meanwhile(on_device=device is not None):
        result = func(*args, **({**kwargs, "device": "cpu"} if device is not None else kwargs))
    shared = source if getattr(func, "__name__", "") in ("as_tensor", "asarray") else None
    result = _placed(result, shared, device)
    if device is None and getattr(func, "__module__", None) in TORCHS_MODULES:
        return _left_on_host(result, shared, host.is_meant_by(name, is_torch(caller)))
    return result


def to(func: Call, args: Args, kwargs: Kwargs, caller: Any) -> Any:
    tensor, *rest = args
    name = rest[0] if rest else kwargs.get("device", kwargs.get("other", kwargs.get("tensor")))
    if name is None or isinstance(name, (torch.dtype, type)):
        return compute(func, args, kwargs)
    device = mark_of(name) if isinstance(name, Tensor) else marks.named_by(name)
    _note_transfer(tensor, device)
    if device is not None and not isinstance(name, Tensor):
        rest, kwargs = (["cpu", *rest[1:]], kwargs) if rest else ([], {**kwargs, "device": "cpu"})
    with doing.meanwhile(on_device=device is not None):
        result = _placed(func(tensor, *rest, **kwargs), tensor, device)
    if device is not None:
        return result
    if isinstance(name, Tensor):
        return _left_on_host(result, tensor, host.origin_of(name) is not None)
    return _left_on_host(result, tensor, host.is_meant_by(name, is_torch(caller)))


def move(tensor: Any, device: Any = None, non_blocking: bool = False, **options: Any) -> Any:
    """`Tensor.cuda`, or `Tensor.npu`."""
    return tensor.to(context.kind if device is None else device, **options)


def to_cpu(func: Call, args: Args, kwargs: Kwargs, caller: Any) -> Any:
    _note_transfer(args[0], None)
    return _left_on_host(_placed(func(*args, **kwargs), args[0], None), args[0], True)


def retype(func: Call, args: Args, kwargs: Kwargs, caller: Any) -> Any:
    tensor, wanted = args[0], args[1] if len(args) > 1 else kwargs.get("dtype")
    prefix = f"torch.{context.kind}."
    if wanted is None:
        is_shown = mark_of(tensor) is not None and not is_torch(caller)
        note_if_lost(tensor, caller, is_decision=False)
        return func(tensor).replace("torch.", prefix) if is_shown else func(tensor)
    if isinstance(wanted, torch.dtype):
        return compute(func, args, kwargs)
    name = wanted if isinstance(wanted, str) else f"{wanted.__module__}.{wanted.__name__}"
    device = (mark_of(tensor) or marks.named_by(context.kind)) if prefix in name else None
    _note_transfer(tensor, device)
    result = _placed(func(tensor, name.replace(prefix, "torch.")), tensor, device)
    # The name may be what `type()` said of a tensor that we lost track of.
    return result if device else _left_on_host(result, tensor, host.is_meant_by(name, False))


def pin(func: Call, args: Args, kwargs: Kwargs, caller: Any) -> Any:
    if mark_of(args[0]) is not None:
        name = args[0].type().replace("torch.", f"torch.{context.kind}.")
        message = f"cannot pin '{name}' only dense CPU tensors can be pinned"
        raise rule_error(RuntimeError, message)
    context.use()
    return _left_on_host(args[0].clone(), args[0], True)
