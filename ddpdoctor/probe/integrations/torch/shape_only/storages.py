"""Remember which storages hold made-up values, and keep the large ones out of memory.

A hollow storage is an ordinary one whose pages are never written. They read as zeros.
"""

from __future__ import annotations

import ctypes
import mmap
from typing import Any

import torch

from ....core.patching import Call, wrap
from ....core.process import process
from ....training import made_up_values
from ..dispatch.operators import is_dense, is_heavy

# In rising order. A small weight is real, but a heavy kernel that takes it is the model's work.
REAL, WEIGHT, MADE_UP, HOLLOW = range(4)
_STATE = "_shape_only_state"
_MAP_FIXED, _MAP_NORESERVE = 0x10, 0x4000
# Unreserved, or the kernel would refuse to fork a process that has mapped more than there is.
_FRESH = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE
_map = ctypes.CDLL(None).mmap
_map.restype = ctypes.c_void_p
_map.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]


def state_of(storage: Any) -> int:
    return getattr(storage, _STATE, REAL)


def state(tensor: Any) -> int:
    return getattr(tensor.untyped_storage(), _STATE, REAL)


def set_state(storage: Any, new: int) -> None:
    setattr(storage, _STATE, new)


def _clear(address: int, size: int) -> None:
    """Put fresh pages there. The allocator may have handed out used ones, which are not zero."""
    page, end = mmap.PAGESIZE, address + size
    first, last = -(-address // page) * page, end // page * page
    if first >= last:
        ctypes.memset(address, 0, size)
        return
    _map(first, last - first, mmap.PROT_READ | mmap.PROT_WRITE, _FRESH | _MAP_FIXED, -1, 0)
    ctypes.memset(address, 0, first - address)
    ctypes.memset(last, 0, end - last)


def new_hollow(size: int) -> Any:
    try:
        storage = torch.UntypedStorage(size, device="cpu")
        _clear(storage.data_ptr(), size)
    except RuntimeError:  # it is larger than this machine's memory; and now cannot be resized
        pages = mmap.mmap(-1, size, _FRESH)
        storage = torch.frombuffer(pages, dtype=torch.uint8).untyped_storage()
    set_state(storage, HOLLOW)
    made_up_values.note_skipping()
    return storage


def hollow_out(tensor: Any) -> None:
    """What it held is overwritten. Memory that is shared, or an array's, is left as it is."""
    storage = tensor.untyped_storage()
    if state_of(storage) == HOLLOW:
        return
    size = tensor.numel() * tensor.element_size()
    is_own = storage.resizable() and not storage.is_shared()
    if is_own and tensor.is_contiguous() and size <= storage.nbytes():
        _clear(tensor.data_ptr(), size)
    set_state(storage, HOLLOW)
    made_up_values.note_skipping()


def note_weight(parameter: Any) -> None:
    if not process.plan.shape_only or not is_dense(parameter) or state(parameter) != REAL:
        return
    if is_heavy(parameter):
        hollow_out(parameter)
    else:
        set_state(parameter.untyped_storage(), WEIGHT)


def _resize(real: Call, storage: Any, size: int) -> Any:
    """FSDP gives a freed layer its storage back so."""
    was_empty, result = not storage.nbytes(), real(storage, size)
    if was_empty and size and state_of(storage) == HOLLOW:
        _clear(storage.data_ptr(), size)
    return result


PATCHES = [wrap("torch", "UntypedStorage.resize_", _resize)]
