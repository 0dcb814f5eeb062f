"""Collectives of made-up tensors. The ranks still meet, but send one number."""

from __future__ import annotations

from typing import Any

import torch

from ....core.process import process
from ..dispatch.operators import Args, Kwargs, Operator, is_heavy, tensors_in
from . import outlines, skipping, storages
from .storages import HOLLOW, MADE_UP, REAL

_BETWEEN_TWO = ("send", "recv_", "recv_any_source_")


def _group(operator: Operator, args: Args, kwargs: Kwargs) -> Any:
    given = operator.named(args, kwargs)
    c10d = torch._C._distributed_c10d
    if "process_group" in given:
        return c10d.ProcessGroup.unbox(given["process_group"])
    name = given["group_name"]
    return c10d._resolve_process_group(name) if isinstance(name, str) else name


def _agreed_state(operator: Operator, args: Args, kwargs: Kwargs, inputs: list[Any]) -> int:
    """Each rank must do the same, though one that only receives has nothing made-up yet."""
    has_heavy = any(map(is_heavy, inputs))
    if operator.name in _BETWEEN_TWO:  # they cannot ask each other, so the size decides
        return HOLLOW if has_heavy else MADE_UP
    is_made_up = max(map(storages.state, inputs)) >= MADE_UP
    votes = torch.tensor([is_made_up, has_heavy], dtype=torch.int32)
    if not process.plan.makes_up_peers:
        _group(operator, args, kwargs).allreduce([votes]).wait()
    return REAL if not votes[0] else HOLLOW if votes[1] else MADE_UP


def _finished(operator: Operator, args: Args) -> Any:
    """What a collective of the `c10d` namespace returns: its first argument, and a handle."""
    future: Any = torch.futures.Future()
    future.set_result(tensors_in(args[:1]))
    work = torch._C._distributed_c10d._create_work_from_future(future).boxed()
    return (args[0], work) if len(operator.func._schema.returns) > 1 else work


def run(operator: Operator, args: Args, kwargs: Kwargs, inputs: list[Any]) -> Any:
    if "barrier" in operator.name or not any(tensor.is_floating_point() for tensor in inputs):
        return operator.call(*args, **kwargs)
    state = _agreed_state(operator, args, kwargs, inputs)
    is_native = operator.namespace == "c10d"
    if state == HOLLOW and not is_native and (outline := outlines.of(operator, args, kwargs)):
        return skipping.skip(operator, args, kwargs, inputs, outline)
    if state != HOLLOW or not is_native:
        result = operator.call(*args, **kwargs)
    elif operator.name in _BETWEEN_TWO:
        result = operator.call([torch.zeros(1) for _ in args[0]], *args[1:], **kwargs)
    else:
        result = _finished(operator, args)
    if state != REAL and operator.name != "send":
        skipping.note_overwritten(tensors_in(args[:1] if is_native else (result,)))
    return result
