"""Find a real accelerator without initialising it, and note who uses it."""

from __future__ import annotations

import glob
import os
import sys
from collections.abc import Callable
from typing import Any

from ..hooks import when_imported, wrap
from . import context

# Where there is no NVML to ask: ROCm and Jetson.
_OTHER_GPU_FILES = ("/dev/kfd", "/dev/nvmap")


def has_npu() -> bool:
    return os.path.exists("/dev/davinci_manager")


def find(torch: Any) -> tuple[str, int]:
    """The kind and number of devices. Asking the driver would rule out forked workers."""
    if has_npu():
        return "npu", len(glob.glob("/dev/davinci[0-9]*"))
    if torch.cuda._is_compiled():
        is_other = any(map(os.path.exists, _OTHER_GPU_FILES))
        count = torch.cuda.device_count() if is_other else torch.cuda._device_count_nvml()
        if count > 0:
            return "cuda", count
    if getattr(getattr(torch, "xpu", None), "_is_compiled", bool)() and os.path.exists("/dev/dri"):
        return "xpu", len(glob.glob("/dev/dri/renderD*"))
    return ("mps", 1) if sys.platform == "darwin" and torch.backends.mps.is_built() else ("", 0)


def watch(torch: Any, kind: str, count: int) -> None:
    context.kind, context.count = kind, count
    if kind == "npu":
        when_imported("torch_npu", _watch_npu)
    else:
        _watch_module(getattr(torch, kind))


def _watch_module(module: Any) -> None:
    def initialise(real: Callable[[], None]) -> None:
        if not context.initialised:
            context.note_use(bool(module._is_in_bad_fork()))
        real()
        context.initialised = True
        context.announce()

    def choose(real: Callable[[Any], None], device: Any) -> None:
        real(device)
        context.choose(module.current_device())
        context.note_index(context.current_index(), is_explicit=True)

    wrap(module, "_lazy_init", initialise)
    wrap(module, "set_device", choose)


def _watch_npu(torch_npu: Any) -> None:
    context.version = str(torch_npu.__version__)
    _watch_module(torch_npu.npu)
