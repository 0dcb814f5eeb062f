"""Remember where a tensor "is": a mark on its storage, which its views share."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from typing import Any

from ....core.registry import Event
from ....devices.context import context
from ....introspect import values

# A storage has come to be on a device, or on the host.
PLACED: Event[Callable[[Any, bool], None]] = Event()
_MARK, _HOST_MARK = "_stand_in_device", "_stand_in_origin"
# torch's own code is told "cpu". Each device has its own such object, so that when torch hands it
# back, as in `y.to(x.device)`, we know which device was meant.
_disguises: dict[Any, Any] = {}
_disguised: dict[int, Any] = {}


def is_torch_file(path: str) -> bool:
    return path.startswith(os.path.dirname(sys.modules["torch"].__file__ or "") + os.sep)


def storage_of(tensor: Any) -> Any:
    try:
        return tensor.untyped_storage()
    except Exception:
        return None  # sparse, nested, lazy, being transformed, or of a library's own class


def read(storage: Any) -> Any:
    return getattr(storage, _MARK, None)


def write(storage: Any, device: Any) -> None:
    if storage is not None:
        setattr(storage, _MARK, device)
        setattr(storage, _HOST_MARK, None)
        PLACED.emit(storage, device is not None)


def read_host(storage: Any) -> Any:
    return getattr(storage, _HOST_MARK, None)


def write_host(storage: Any, origin: Any) -> None:
    if storage is not None:
        setattr(storage, _HOST_MARK, origin)
        if origin is not None:
            PLACED.emit(storage, False)


def device_of(tensor: Any) -> Any:
    """The accelerator, real or simulated, that holds a tensor; or None."""
    with values.unobserved():
        if tensor.device.type in ("cpu", "meta"):
            return read(storage_of(tensor))
        return tensor.device


def disguise(device: Any) -> Any:
    if device not in _disguises:
        _disguises[device] = sys.modules["torch"].device("cpu")
        _disguised[id(_disguises[device])] = device
    return _disguises[device]


def is_disguise(name: Any) -> bool:
    return id(name) in _disguised


def named_by(name: Any) -> Any:
    """The stand-in device that an argument names, with its index; or None."""
    torch = sys.modules["torch"]
    if isinstance(name, torch.device):
        if id(name) in _disguised:
            return _disguised[id(name)]
        name = str(name)
    elif values.number_type(name) is int:
        name = f"{context.kind}:{name}"
    if not isinstance(name, str) or name.partition(":")[0] not in (context.kind, *context.aliases):
        return None
    with values.unobserved():
        return torch.device(f"{context.kind}:{name.partition(':')[2] or context.current_index()}")


def index_of(name: Any) -> int:
    device = None if name is None else named_by(name)
    return context.current_index() if device is None else int(device.index)
