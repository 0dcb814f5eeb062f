"""Register the stand-in with torch as the device type "npu"."""

from __future__ import annotations

import functools
from types import ModuleType
from typing import Any

import torch
from torch.utils import backend_registration

from . import api, marks, transfers


def require_support() -> None:
    if not hasattr(backend_registration, "_setup_privateuseone_for_python_backend"):
        raise NotImplementedError("the stand-in NPU needs a later torch")


def register() -> None:
    """Make "npu" a device name, with `torch.npu` and the methods that go with it."""

    module: Any = ModuleType("torch.npu")
    vars(module).update(api.members(), __path__=[])
    module.get_amp_supported_dtype = api.constant([torch.float16, torch.bfloat16])
    module.set_compile_mode = module.set_option = api.constant(None)
    module.amp = ModuleType("torch.npu.amp")
    module.amp.autocast = lambda enabled=True, **options: torch.autocast("npu", enabled=enabled)
    module.amp.GradScaler = functools.partial(torch.amp.GradScaler, "npu")
    backend_registration._setup_privateuseone_for_python_backend("npu", module)
    torch.Tensor.npu = transfers.move
    torch.Tensor.is_npu = property(lambda tensor: marks.device_of(tensor) is not None)
    torch.nn.Module.npu = lambda self, device=None: self._apply(lambda t: t.npu(device))
