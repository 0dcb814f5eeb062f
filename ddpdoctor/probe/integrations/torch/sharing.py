"""Device tensors that go to another process: note them, and keep the stand-in's marks on them."""

from __future__ import annotations

import sys
from typing import Any

from ...core.patching import Call, Patch, wrap
from ...devices import handoffs
from ...devices.context import context
from ...introspect import values
from .stand_in import marks


def _share_memory(real: Call, tensor: Any) -> Any:
    if context.initialised and marks.device_of(tensor) is not None:
        handoffs.note("share_memory_", {"the tensor": tensor})
        if context.simulated:
            return tensor
    return real(tensor)


def _rebuild(device: str, rebuild: Call, arguments: tuple[Any, ...]) -> Any:
    """In the process that receives it, which needs a context of its own to open it."""
    context.use()
    tensor = rebuild(*arguments)
    with values.unobserved():
        marks.write(marks.storage_of(tensor), sys.modules["torch"].device(device))
    return tensor


def _keeping_mark(reduce: Call) -> Call:
    def reduce_with_mark(tensor: Any) -> Any:
        device = marks.device_of(tensor) if context.simulated and context.opened else None
        return reduce(tensor) if device is None else (_rebuild, (str(device), *reduce(tensor)))

    return reduce_with_mark


def _register_reducers(torch: Any) -> None:
    from multiprocessing.reduction import ForkingPickler

    reducers = ForkingPickler._extra_reducers  # type: ignore[attr-defined]
    for cls in (torch.Tensor, torch.nn.Parameter):
        ForkingPickler.register(cls, _keeping_mark(reducers[cls]))


PATCHES = [
    Patch("torch", "torch's reducers for tensors", _register_reducers),
    wrap("torch", "Tensor.share_memory_", _share_memory),
]
