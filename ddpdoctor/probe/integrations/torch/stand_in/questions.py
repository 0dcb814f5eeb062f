"""Answer where a tensor is: the device for the job and its libraries, and the CPU for torch."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from .....protocol.stacks import OWN_FOLDER
from ....core.patching import Call
from ....devices.context import context, rule_error
from ....introspect import values
from ..shape_only import made_up
from . import host, marks
from .computing import Args, Kwargs, Tensor, mark_of, where


def _asker(caller: Any) -> Any:
    """Another mode may have passed the call on, or one of our wrappers."""
    while caller.f_back and (
        caller.f_code.co_name in ("__torch_function__", "handle_torch_function")
        or caller.f_code.co_filename.startswith(OWN_FOLDER)
    ):
        caller = caller.f_back
    return caller


def is_torch(caller: Any) -> bool:
    return marks.is_torch_file(_asker(caller).f_code.co_filename)


def device_asked(func: Call, args: Args, kwargs: Kwargs, caller: Any) -> Any:
    device = mark_of(args[0])
    if device is not None:
        return marks.disguise(device) if is_torch(caller) else device
    # A subclass, such as ShardedTensor, may answer this question and no other.
    if (answer := func(*args)).type != "cpu":
        return answer
    note_if_lost(args[0], caller, is_decision=False)
    return host.device(is_certain=host.origin_of(args[0]) is not None)


def _is_cpu(tensor: Any) -> bool:
    with values.unobserved():
        return bool(tensor.is_cpu)


def note_if_lost(tensor: Any, caller: Any, is_decision: bool) -> None:
    if context.initialised and where(tensor) is None and not is_torch(caller) and _is_cpu(tensor):
        host.note_question(_asker(caller), is_decision)


def answering(answer: Callable[[Any], Any]) -> Call:
    def query(func: Call, args: Args, kwargs: Kwargs, caller: Any) -> Any:
        device = mark_of(args[0])
        note_if_lost(args[0], caller, is_decision=True)
        return func(*args) if device is None or is_torch(caller) else answer(device)

    return query


def to_numpy(func: Call, args: Args, kwargs: Kwargs, caller: Any) -> Any:
    device = mark_of(args[0])
    if values.is_made_up(args[0]):
        made_up.write_out_for_reader(args[0])
    if device is None:
        return func(*args, **kwargs)
    if kwargs.get("force") or (func is Tensor.numpy and is_torch(caller)):
        context.use(args[0])
        return func(*args, **kwargs).copy()
    raise rule_error(
        TypeError,
        f"can't convert {device} device type tensor to numpy. Use Tensor.cpu() to copy the "
        "tensor to host memory first.",
    )


def parsing(func: Call, args: Args, kwargs: Kwargs, caller: Any) -> Any:
    """`torch.device(0)` and `Module.to(0)` ask torch which accelerator a bare number means."""
    if args and type(args[0]) is int:
        args = (f"{context.kind}:{args[0]}", *args[1:])
    elif type(kwargs.get("device")) is int:
        kwargs = {**kwargs, "device": f"{context.kind}:{kwargs['device']}"}
    parsed = func(*args, **kwargs)
    # These make a new object of the device, and we know some only by their identity.
    name = args[0] if args else kwargs.get("device")
    is_known = host.is_answer(name) or marks.is_disguise(name)
    if func is torch.device:
        return name if is_known and len(args) == 1 else parsed
    if parsed[0] is None or parsed[0].type != "cpu":
        return parsed
    if isinstance(name, Tensor):
        return (mark_of(name) or host.device(host.origin_of(name) is not None), *parsed[1:])
    return (name if is_known else host.device(host.is_meant_by(name, False)), *parsed[1:])
