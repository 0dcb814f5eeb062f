"""A stand-in for Ascend's `torch_npu`, offered to the user's own import alone."""

from __future__ import annotations

import os
import re
import sys
from importlib.machinery import ModuleSpec
from typing import Any

from ...core import attribution, frames
from ...core.patching import Patch
from ...core.process import process
from ...devices.context import context
from . import accelerator, real_devices

_SUBMODULES = ("torch_npu.npu", "torch_npu.npu.amp", "torch_npu.contrib")
_LACKING = re.compile(
    r"module '(torch_npu|torch\.npu)[\w.]*' has no|No module named 'torch_npu[.']|from 'torch_npu",
    re.I,
)
_TRANSFER = "torch_npu.contrib.transfer_to_npu"


class _Finder:
    """Libraries that merely look for torch_npu must not find it, or they would all choose NPU."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name == "torch_npu":
            importer = next(
                (f for f in reversed(frames.stack()) if "importlib" not in f.file), None
            )
            is_wanted = context.kind == "npu" or process.plan.accelerator == "npu"
            if not (is_wanted or (importer and importer.user)):
                return None
        elif name not in (*_SUBMODULES, _TRANSFER):
            return None
        return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> Any:
        return None

    def exec_module(self, module: Any) -> None:
        _fill(module)
        if module.__name__ == "torch_npu" and not hasattr(module, "npu"):
            # The stand-in's failure is on record. The job gets what it would get without us.
            raise ModuleNotFoundError("No module named 'torch_npu'", name="torch_npu")


@attribution.our_own_work()
def _fill(module: Any) -> None:
    import torch

    from .stand_in import api

    if module.__name__ == _TRANSFER:
        context.aliases.append("cuda")
        api.offer_as_cuda()
    elif module.__name__ == "torch_npu":
        accelerator.start_stand_in("npu")
        if hasattr(torch, "npu"):
            module.__version__, module.npu = torch.__version__.partition("+")[0], torch.npu
            sys.modules.update({"torch_npu.npu": torch.npu, "torch_npu.npu.amp": torch.npu.amp})


def is_missing_from_stand_in(error: BaseException) -> bool:
    return bool(_LACKING.search(frames.describe(error).message))


def _offer(system: Any) -> None:
    if real_devices.has_npu():
        return
    if real_devices.is_torch_npu_installed():
        os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"
    if process.plan.accelerator in ("auto", "npu"):
        system.meta_path.insert(0, _Finder())


# On `sys`, so that it is applied at once: the job may import torch_npu before torch.
PATCHES = [Patch("sys", "the finder of a stand-in torch_npu", _offer)]
