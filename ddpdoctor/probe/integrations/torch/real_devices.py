"""Find a real accelerator without initialising it, and note who uses it."""

from __future__ import annotations

import glob
import importlib.machinery
import os
import sys
from typing import Any

from ....evidence.devices import DeviceKind
from ...core import patching
from ...core.patching import Call, Patch, wrap
from ...devices import visible
from ...devices.context import context
from ...memory import keeping

# Where there is no NVML to ask: ROCm and Jetson.
_OTHER_GPU_FILES = ("/dev/kfd", "/dev/nvmap")


def has_npu() -> bool:
    return os.path.exists("/dev/davinci_manager")


def is_torch_npu_installed() -> bool:
    """Where it is, importing torch loads it, and scripts need not."""
    return importlib.machinery.PathFinder.find_spec("torch_npu") is not None


def find(torch: Any) -> tuple[DeviceKind, int]:
    """The kind and number of devices. Asking the driver would rule out forked workers."""
    if has_npu():
        return "npu", len(glob.glob("/dev/davinci[0-9]*"))
    if torch.cuda._is_compiled():
        is_other = any(map(os.path.exists, _OTHER_GPU_FILES))
        count = torch.cuda.device_count() if is_other else torch.cuda._device_count_nvml()
        # NVML cannot count the parts of a GPU under MIG. A process is sure to get one of them.
        if count < 0 and any(name.startswith("MIG-") for name in visible.listed("cuda") or ()):
            count = 1
        if count > 0:
            return "cuda", count
    if getattr(getattr(torch, "xpu", None), "_is_compiled", bool)() and os.path.exists("/dev/dri"):
        return "xpu", len(glob.glob("/dev/dri/renderD*"))
    return ("mps", 1) if sys.platform == "darwin" and torch.backends.mps.is_built() else ("", 0)


def watch(kind: DeviceKind, count: int) -> None:
    context.adopt(kind, count)
    package = "torch_npu" if kind == "npu" else "torch"

    def initialise(real: Call) -> None:
        if not context.initialised:
            context.note_use(bool(getattr(sys.modules[package], kind)._is_in_bad_fork()))
        real()
        context.note_initialised()

    def choose(real: Call, device: Any) -> None:
        number = str(device).rpartition(":")[2]
        if number.isdigit():  # before the call, which fails for a wrong one
            context.note_index(int(number), is_explicit=True)
        real(device)
        context.choose(getattr(sys.modules[package], kind).current_device())

    def held() -> int | None:
        api = getattr(sys.modules[package], kind) if context.initialised else None
        return api.memory_allocated() if api and hasattr(api, "memory_allocated") else None

    keeping.REALLY_HELD.add(held)
    patches = [
        wrap(package, f"{kind}._lazy_init", initialise),
        wrap(package, f"{kind}.set_device", choose),
        wrap("torch", "accelerator.set_device_index", choose),
        wrap("torch", "accelerator.set_device_idx", choose),
    ]
    if kind == "npu":
        patches.append(Patch(package, "torch_npu's version", _note_version))
    patching.install(*patches, library=package)


def _note_version(torch_npu: Any) -> None:
    context.note_version(str(torch_npu.__version__))
