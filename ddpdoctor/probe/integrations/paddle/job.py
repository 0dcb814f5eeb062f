"""Follow a Paddle job: its training steps, its ranks and their collectives."""

from __future__ import annotations

import functools
import inspect
import re
import sys
from typing import Any

from ....evidence.base import Attribution
from ....evidence.job import NotExamined
from ....evidence.rehearsal import Automatic, Collective
from ...core import frames, patching
from ...core.patching import Call, Patch, replace, wrap
from ...core.process import process
from ...introspect import values
from ...launch import rendezvous
from ...launch.made_up_peers import CannotMakeUpPeers
from ...training import collectives
from ...training.counters import counters

_COLLECTIVES = ("all_reduce", "all_gather", "broadcast", "reduce", "barrier", "all_gather_object")
# What Paddle lacks or trips over by itself, as opposed to (InvalidArgument) and its like.
_LACKS_GPU = re.compile(
    r"kernel `\w+` is not registered|\((Unimplemented|Fatal)\)|not compiled with CUDA"
    r"|in CPU only version|No available device found|use wrong place"
)

# The device that the job last chose.
_asked_for: list[str] = []
# The DataParallel models whose next backward pass will reduce gradients.
_awaiting_gradients: set[int] = set()


def _set_device(real: Call, device: Any) -> Any:
    paddle = sys.modules["paddle"]
    _asked_for[:] = [str(device)]
    has_gpu = paddle.is_compiled_with_cuda() and paddle.device.cuda.device_count()
    if isinstance(device, str) and device.startswith("gpu") and not has_gpu:
        if process.claim("paddle-on-cpu"):
            process.emit(
                NotExamined("device use", "there is no stand-in for Paddle, so it ran on the CPU")
            )
        device = "cpu"
    return real(device)


def explain(error: BaseException) -> Attribution | None:
    """Some kernels, and most for half precision, exist only for the GPU."""
    paddle, failure = sys.modules.get("paddle"), frames.describe(error)
    is_inside = any("/paddle/" in frame.file for frame in failure.frames[-1:])
    if not (is_inside or "/paddle/" in failure.message) or not _LACKS_GPU.search(failure.message):
        return None
    if _asked_for[-1:] == ["cpu"] or getattr(paddle, "get_device", str)() != "cpu":
        return None
    text = f"Paddle ran on the CPU, and may need its GPU for this ({failure.short_headline})"
    return Attribution("no-device", "guessed", text)


def _init_parallel_env(real: Call, *args: Any, **kwargs: Any) -> Any:
    ranks = sys.modules["paddle"].distributed
    if ranks.get_world_size() < 2:
        return real(*args, **kwargs)
    if process.plan.makes_up_peers:
        raise CannotMakeUpPeers("Paddle has no process group that runs without its other ranks")
    with rendezvous.joining(ranks.get_world_size(), ranks.get_rank):
        return real(*args, **kwargs)


def _record(kind: str, tensor: Any = None, automatic: Automatic = "") -> None:
    if process.has_group() and not process.is_loading():
        detail = values.look(tensor).removeprefix("Tensor ") if tensor is not None else ""
        everyone = list(range(process.world_size))
        collectives.emit(
            Collective(
                "all",
                everyone,
                kind,
                f"{kind} {detail}",
                detail,
                frames.caller(),
                automatic=automatic,
            )
        )


def _recording(kind: str, original: Call) -> Call:
    parameters = inspect.signature(original).parameters

    def call(real: Call, /, *args: Any, **kwargs: Any) -> Any:
        arguments = {**dict(zip(parameters, args)), **kwargs}
        if collectives.is_muted() or arguments.get("group") is not None:
            return real(*args, **kwargs)
        _record(kind, arguments.get("tensor"))
        with collectives.muted():
            return real(*args, **kwargs)

    return patching.wrapping(original, call)


def _parallel_forward(real: Call, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    if sys.modules["paddle"].is_grad_enabled() and model.grad_need_sync:
        _awaiting_gradients.add(id(model))
    return real(model, *args, **kwargs)


def _backward(real: Call, /, *args: Any, **kwargs: Any) -> Any:
    if _awaiting_gradients:
        _awaiting_gradients.clear()
        _record("DataParallel's gradient all_reduce", automatic="gradients")
    return counters.backward(real, *args, **kwargs)


def _step(real: Call, /, *args: Any, **kwargs: Any) -> Any:
    result = real(*args, **kwargs)
    if counters.has_unapplied_gradients:
        counters.note_step()
    return result


def _count_steps(paddle: Any) -> None:
    for cls in filter(inspect.isclass, vars(paddle.optimizer).values()):
        for name in {"step", "minimize"} & vars(cls).keys():
            setattr(cls, name, patching.wrapping(getattr(cls, name), _step))


DEVICE_PATCHES = [wrap("paddle", name, _set_device) for name in ("set_device", "device.set_device")]
LAUNCH_PATCHES = [
    wrap("paddle", f"{owner}.init_parallel_env", _init_parallel_env, "the job's ranks")
    for owner in ("distributed", "distributed.parallel")
]
TRAINING_PATCHES = [
    wrap("paddle", "Tensor.backward", _backward, "backward passes"),
    wrap("paddle", "nn.Layer.__call__", counters.forward, "forward passes"),
    wrap("paddle", "DataParallel.forward", _parallel_forward),
    wrap("paddle", "optimizer.Optimizer.__init__", counters.new_optimizer, "optimizer steps"),
    Patch("paddle", "the steps of Paddle's optimizers", _count_steps, "optimizer steps"),
    *(
        replace(
            "paddle",
            f"distributed.{kind}",
            functools.partial(_recording, kind),
            "the ranks' collectives",
        )
        for kind in _COLLECTIVES
    ),
]
