"""When the job imports torch: watch the real accelerator, or put a stand-in in its place."""

from __future__ import annotations

import contextlib
import importlib.machinery
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

from ...evidence.devices import REFUSED_AFTER_FORK, Accelerator
from ...evidence.job import Gap
from .. import blame, frames, state
from ..hooks import when_imported, wrap
from . import context, handoffs, limits, npu, real

_DEFAULT_COUNT = 2
_cuda_as_it_was: dict[str, Any] = {}


def stand_in(kind: str) -> None:
    from . import api, mode, training

    if context.kind == kind:
        return
    torch = sys.modules["torch"]
    is_first, context.kind, context.simulated = not context.simulated, kind, True
    context.count = 1 if state.plan.side_run == "nodes" else state.plan.nproc or _DEFAULT_COUNT
    os.environ["USE_HUB_KERNELS"] = "0"  # or transformers fetches CUDA kernels, and calls them
    with blame.our_own_work():
        if kind == "npu":
            vars(torch.cuda).update(_cuda_as_it_was)
            npu.register()
        else:
            offer_cuda_names()
        api.offer_as_accelerator()
        if is_first:
            mode.install()
            training.install()


def offer_cuda_names() -> None:
    from . import api

    _cuda_as_it_was.update(api.offer_as_cuda())


def _can_mark(torch: Any) -> bool:
    """In torch 2.1 and before, a storage forgets its attributes."""
    tensor = torch.empty(1)
    return tensor.untyped_storage() is tensor.untyped_storage()


def _on_torch(torch: Any) -> None:
    wanted = state.plan.accelerator
    kind, count = ("", 0) if wanted == "none" else real.find(torch)
    # With fewer devices than ranks, a rank would fail by our doing.
    is_enough = count >= state.launched_ranks and state.plan.side_run != "nodes"
    if kind and state.claim("real-devices"):
        state.emit(Accelerator(kind, False, count, False))
    handoffs.install(torch)
    if kind and wanted in ("auto", kind) and is_enough:
        real.watch(torch, kind, count)
        return
    wrap(torch, "compile", _compile_nothing)
    if wanted == "none":
        return
    if _can_mark(torch):
        stand_in("npu" if wanted == "npu" or (wanted == "auto" and _has_torch_npu()) else "cuda")
    elif state.claim("no-stand-in"):
        state.emit(Gap("device use", "the stand-in accelerator needs a later torch, such as 2.4"))


def _has_torch_npu() -> bool:
    """Where it is installed, importing torch loads it, and scripts need not."""
    return importlib.machinery.PathFinder.find_spec("torch_npu") is not None


def _compile_nothing(compile_for_real: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Compiling for the CPU takes minutes, and says nothing about the job's real device."""
    compiler = getattr(sys.modules["torch"], "compiler", None)
    if compiler is None or not hasattr(compiler, "set_stance"):
        return compile_for_real(*args, **{**kwargs, "disable": True})
    # The model is still wrapped, so that its checkpoints have the keys that the real ones have.
    compiler.set_stance("force_eager")
    return compile_for_real(*args, backend="eager")


@contextlib.contextmanager
def as_the_job_has_it() -> Iterator[None]:
    """For our trials: they see the stand-in, and leave its state as they found it."""
    if not context.simulated:
        yield
        return
    from . import mode

    before = context.initialised, context.opened
    try:
        with mode.active():
            yield
    finally:
        context.initialised, context.opened = before


def rest_until_needed() -> None:
    """In a scanner: the stand-in slows every torch call, and few datasets need it."""
    if context.simulated:
        from . import mode

        mode.turn_off()


def wake() -> bool:
    """Whether the stand-in had been resting."""
    if not context.simulated:
        return False
    from . import mode

    was_resting = not mode.is_on()
    mode.turn_on()
    return was_resting


def is_needed_again(error: BaseException) -> bool:
    message = frames.describe(error).message
    return (
        bool(limits.NEEDS_DEVICE.search(message) or REFUSED_AFTER_FORK.search(message)) and wake()
    )


def install() -> None:
    blame.explainers.append(limits.explain)
    wanted = state.plan.accelerator
    if wanted == "none":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    if not real.has_npu():
        if _has_torch_npu():
            os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"
        if wanted in ("auto", "npu"):
            sys.meta_path.insert(0, npu.Finder())
    when_imported("torch", _on_torch)
