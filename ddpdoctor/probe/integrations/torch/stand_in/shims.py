"""Shims that carry the usual GPU training code: loss scaling, generators, checkpoints."""

from __future__ import annotations

from typing import Any

import torch

from ....core.patching import Call, Patch, replace, wrap
from ....devices.context import context
from . import api, marks

_BEFORE_THE_CPU = 5  # torch.load asks its handlers in order; the CPU's has 10


def _storage_to_device(storage: Any, device: Any = None, *args: Any, **kwargs: Any) -> Any:
    context.use()
    target = marks.named_by(context.kind if device is None else device)
    marks.write(getattr(storage, "_untyped_storage", storage), target)
    return storage


def _patch_checkpoints(torch: Any) -> None:
    def tag(storage: Any) -> str | None:
        return str(marks.read(storage) or "") or None

    def restore(storage: Any, location: str) -> Any:
        return _storage_to_device(storage, location) if marks.named_by(location) else None

    torch.serialization.register_package(_BEFORE_THE_CPU, tag, restore)
    torch.UntypedStorage.cuda = torch.TypedStorage.cuda = _storage_to_device


def _generator_class(real: Any) -> Any:
    class Meta(type(real)):  # type: ignore[misc]
        def __call__(cls, device: Any = "cpu") -> Any:
            if marks.named_by(device) is None:
                return real(device)
            context.use()
            return real("cpu")

        def __instancecheck__(cls, value: Any) -> bool:
            return isinstance(value, real)

    return Meta("Generator", (real,), {"__module__": "torch"})


def _default_tensor_type(real: Call, wanted: Any) -> None:
    name = wanted if isinstance(wanted, str) else f"{wanted.__module__}.{wanted.__name__}"
    is_on_device = f".{context.kind}." in name
    # Not through `real`, which needs the native class that `arrivals` has replaced.
    torch.set_default_dtype(getattr(torch, name.rpartition(".")[2]).dtype)
    torch.set_default_device(context.kind if is_on_device else None)


def _with_the_cpu(real: Call, *args: Any, **kwargs: Any) -> list[str]:
    return [*real(*args, **kwargs), "cpu"]


_CAPTURABLE = "adadelta adam adamax asgd nadam radam rmsprop rprop"
PATCHES = [
    wrap("torch", "amp.GradScaler.__init__", api.on_cpu(1, "device")),
    wrap("torch", "Tensor.record_stream", lambda real, tensor, stream: context.use(tensor)),
    wrap("torch", "set_default_tensor_type", _default_tensor_type),
    # The optimizers import it by name as torch loads, and ask it where `capturable` works.
    *(
        wrap(f"torch.optim.{name}", "_get_capturable_supported_devices", _with_the_cpu)
        for name in _CAPTURABLE.split()
    ),
    # On a GPU they work on all parameters at once by default, with larger temporaries.
    wrap("torch.optim.optimizer", "_get_foreach_kernels_supported_devices", _with_the_cpu),
    Patch("torch", "devices in checkpoints", _patch_checkpoints),
    replace("torch", "Generator", _generator_class),
]
