"""A stand-in for Ascend's `torch_npu`, offered to the user's own import alone."""

from __future__ import annotations

import functools
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from .. import frames, state
from . import context

_SUBMODULES = ("torch_npu.npu", "torch_npu.npu.amp", "torch_npu.contrib")
_TRANSFER = "torch_npu.contrib.transfer_to_npu"


class Finder:
    """Libraries that merely look for torch_npu must not find it, or they would all choose NPU."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name == "torch_npu":
            importer = next(
                (f for f in reversed(frames.stack()) if "importlib" not in f.file), None
            )
            is_wanted = context.kind == "npu" or state.plan.accelerator == "npu"
            if not (is_wanted or (importer and importer.user)):
                return None
        elif name not in (*_SUBMODULES, _TRANSFER):
            return None
        return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> Any:
        return None

    def exec_module(self, module: Any) -> None:
        import torch

        from . import choice

        if module.__name__ == _TRANSFER:
            context.aliases.append("cuda")
            choice.offer_cuda_names()
        elif module.__name__ == "torch_npu":
            choice.stand_in("npu")
            module.__version__, module.npu = torch.__version__.partition("+")[0], torch.npu
            sys.modules.update({"torch_npu.npu": torch.npu, "torch_npu.npu.amp": torch.npu.amp})


def register() -> None:
    """Make "npu" a device name, with `torch.npu` and the methods that go with it."""
    import torch
    from torch.utils import backend_registration

    from . import api, marks, mode

    module: Any = ModuleType("torch.npu")
    vars(module).update(api.members(), __path__=[])
    module.get_amp_supported_dtype = api.constant([torch.float16, torch.bfloat16])
    module.set_compile_mode = module.set_option = api.constant(None)
    module.amp = ModuleType("torch.npu.amp")
    module.amp.autocast = lambda enabled=True, **options: torch.autocast("npu", enabled=enabled)
    module.amp.GradScaler = functools.partial(torch.amp.GradScaler, "npu")
    backend_registration._setup_privateuseone_for_python_backend("npu", module)
    torch.Tensor.npu = mode.move
    torch.Tensor.is_npu = property(lambda tensor: marks.device_of(tensor) is not None)
    torch.nn.Module.npu = lambda self, device=None: self._apply(lambda t: t.npu(device))
