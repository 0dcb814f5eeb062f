"""When the job imports torch: watch the real accelerator, or put a stand-in in its place."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

from ....evidence.devices import Accelerator, DeviceKind
from ....evidence.job import NotExamined
from ....protocol.seat import DEFAULT_RANKS
from ...core import events, frames, patching
from ...core.patching import Patch, wrap
from ...core.process import process
from ...devices.context import context
from ...memory.forecast import forecast
from . import real_devices, stand_in


def start_stand_in(kind: DeviceKind) -> None:
    if context.kind != kind:
        patching.install(
            Patch(
                "torch", f"the stand-in for {kind}", functools.partial(_start, kind), "device use"
            ),
            library="torch",
        )


def _start(kind: DeviceKind, torch: Any) -> None:
    from .stand_in import api, arrivals, attention, autocast, mode, npu_backend, parallel, shims

    if kind == "npu":
        npu_backend.require_support()
    is_first = not context.simulated
    count = process.seat.devices or process.plan.nproc or DEFAULT_RANKS
    context.adopt(kind, process.plan.devices or count, mode)
    events.stand_in_started.emit()
    if kind == "npu":
        api.withdraw_as_cuda()
        npu_backend.register()
    else:
        api.offer_as_cuda()
    api.offer_as_accelerator()
    if is_first:
        mode.turn_on()
        for part in (mode, shims, autocast, attention, parallel, arrivals):
            patching.install(*part.PATCHES, library="torch")


def is_missing_from_stand_in(error: BaseException) -> bool:
    """As when the job asks one of its streams for an attribute that it does not have."""
    return type(getattr(error, "obj", None)).__module__.startswith(stand_in.__name__)


def _can_mark(torch: Any) -> bool:
    """In torch 2.1 and before, a storage forgets its attributes."""
    tensor = torch.empty(1)
    return tensor.untyped_storage() is tensor.untyped_storage()


def _choose(torch: Any) -> None:
    wanted = process.plan.accelerator
    kind: DeviceKind
    kind, count = ("", 0) if wanted == "none" else real_devices.find(torch)
    # With fewer devices than ranks, a rank would fail by our doing.
    is_enough = count >= process.seat.local_size
    is_enough &= not (process.seat.needs_stand_in or process.plan.needs_stand_in)
    is_enough &= not process.plan.shape_only
    if kind and process.claim("real-devices"):
        process.emit(Accelerator(kind, False, count, False))
    if kind and wanted in ("auto", kind) and is_enough:
        real_devices.watch(kind, count)
        if process.plan.command == "scan-dataset" and _can_mark(torch):
            patching.install(Patch("torch", "a look at each kernel", _see_real), library="torch")
        return
    patching.install(wrap("torch", "compile", _compile_nothing), library="torch")
    if _can_mark(torch):
        patching.install(Patch("torch", "a look at each kernel", _see_kernels), library="torch")
    if wanted == "none":
        return
    if _can_mark(torch):
        is_npu = wanted == "npu" or (wanted == "auto" and real_devices.is_torch_npu_installed())
        start_stand_in("npu" if is_npu else "cuda")
    elif process.claim("no-stand-in"):
        process.emit(
            NotExamined("device use", "the stand-in accelerator needs a later torch, such as 2.4")
        )


def _see_kernels(torch: Any) -> None:
    from .dispatch import mode

    mode.start()


def _see_real(torch: Any) -> None:
    from .dispatch import mode

    mode.start_beside_real_device()


def _compile_nothing(compile_for_real: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Compiling for the CPU takes minutes, and says nothing about the job's real device."""
    compiled = getattr(args[0], "__self__", args[0]) if args else None
    # Libraries compile functions of theirs that the job may never call.
    if isinstance(compiled, sys.modules["torch"].nn.Module) or frames.stack()[-1].user:
        forecast.savers.add("torch.compile")
    compiler = getattr(sys.modules["torch"], "compiler", None)
    if compiler is None or not hasattr(compiler, "set_stance"):
        return compile_for_real(*args, **{**kwargs, "disable": True})
    # The model is still wrapped, so that its checkpoints have the keys that the real ones have.
    compiler.set_stance("force_eager")
    return compile_for_real(*args, backend="eager")


PATCHES = [Patch("torch", "the choice of an accelerator", _choose, "device use")]
