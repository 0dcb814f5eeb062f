"""Follow a Paddle job: its training steps, its ranks and their collectives."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from typing import Any

from ..evidence.job import Gap
from ..evidence.rehearsal import Collective
from . import distributed, ending, frames, state, values
from .hooks import when_imported, wrap

Call = Callable[..., Any]
_COLLECTIVES = ("all_reduce", "all_gather", "broadcast", "reduce", "barrier", "all_gather_object")
_in_collective = False
_awaits_gradients = False


def _set_device(real: Call, device: Any) -> Any:
    paddle = sys.modules["paddle"]
    has_gpu = paddle.is_compiled_with_cuda() and paddle.device.cuda.device_count()
    if isinstance(device, str) and device.startswith("gpu") and not has_gpu:
        if state.claim("paddle-on-cpu"):
            state.emit(Gap("device use", "there is no stand-in for Paddle, so it ran on the CPU"))
        device = "cpu"
    return real(device)


def _init_parallel_env(real: Call, *args: Any, **kwargs: Any) -> Any:
    ranks = sys.modules["paddle"].distributed
    if ranks.get_world_size() < 2:
        return real(*args, **kwargs)
    with distributed.joining(ranks.get_world_size(), ranks.get_rank):
        return real(*args, **kwargs)


def _record(kind: str, tensor: Any = None) -> None:
    from .rehearsal import collectives

    if state.joined_in and not state.is_loading():
        detail = values.look(tensor).removeprefix("Tensor ") if tensor is not None else ""
        everyone = list(range(state.world_size))
        collectives.emit(
            Collective("all", everyone, kind, f"{kind} {detail}", detail, frames.caller())
        )


def _recording(kind: str, signature: inspect.Signature) -> Call:
    def call(real: Call, /, *args: Any, **kwargs: Any) -> Any:
        global _in_collective
        arguments = {**dict(zip(signature.parameters, args)), **kwargs}
        if _in_collective or arguments.get("group") is not None:
            return real(*args, **kwargs)
        _record(kind, arguments.get("tensor"))
        _in_collective = True
        try:
            return real(*args, **kwargs)
        finally:
            _in_collective = False

    return call


def _parallel_forward(real: Call, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    global _awaits_gradients
    _awaits_gradients |= bool(sys.modules["paddle"].is_grad_enabled() and model.grad_need_sync)
    return real(model, *args, **kwargs)


def _patch_for_rehearsal(paddle: Any) -> None:
    from .rehearsal import clock

    def backward(real: Call, /, *args: Any, **kwargs: Any) -> Any:
        global _awaits_gradients
        if _awaits_gradients:
            _awaits_gradients = False
            _record("DataParallel's gradient all_reduce")
        return clock.backward(real, *args, **kwargs)

    def step(real: Call, /, *args: Any, **kwargs: Any) -> Any:
        result = real(*args, **kwargs)
        if clock.has_unapplied_gradients:
            clock.note_step()
        return result

    wrap(paddle.Tensor, "backward", backward)
    wrap(paddle.nn.Layer, "__call__", clock.forward)
    wrap(paddle.DataParallel, "forward", _parallel_forward)
    wrap(paddle.optimizer.Optimizer, "__init__", clock.note_optimizer)
    for cls in filter(inspect.isclass, vars(paddle.optimizer).values()):
        for name in {"step", "minimize"} & vars(cls).keys():
            wrap(cls, name, step)
    for kind in _COLLECTIVES:
        signature = inspect.signature(getattr(paddle.distributed, kind))
        wrap(paddle.distributed, kind, _recording(kind, signature))


def _patch(paddle: Any) -> None:
    frames.arm_stack_dumps()  # Paddle has taken the fatal signals
    for owner in (paddle, paddle.device):
        wrap(owner, "set_device", _set_device)
    for owner in (paddle.distributed, paddle.distributed.parallel):
        wrap(owner, "init_parallel_env", _init_parallel_env)
    if state.plan.command == "rehearse":
        _patch_for_rehearsal(paddle)
    else:
        wrap(paddle.Tensor, "backward", ending.on_step)


def install() -> None:
    when_imported("paddle", _patch)
