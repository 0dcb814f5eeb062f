"""Save hollow tensors as their size alone, and load large files without reading them."""

from __future__ import annotations

import io
import mmap
import os
from typing import Any

import torch

from .....evidence.full_size import STUB
from ....core.patching import Call, replace, wrap
from ....core.process import process
from ..dispatch.operators import HEAVY
from . import storages

# A smaller file is read. The job may have written it itself, and may write it again meanwhile.
_MAPPED_FROM = 256 << 20
_DIGITS, _IS_STUB = 16, ".hollow"


def _writer(base: Any) -> type:
    class PyTorchFileWriter(base):  # type: ignore[misc]
        def write_record(self, name: str, data: Any, size: int) -> None:
            if storages.state_of(data) == storages.HOLLOW and size > HEAVY:
                data = STUB + b"%0*d" % (_DIGITS, size)
                size = len(data)
                super().write_record(name + _IS_STUB, b"1", 1)
            super().write_record(name, data, size)

    PyTorchFileWriter.__module__, PyTorchFileWriter.__qualname__ = "torch._C", "PyTorchFileWriter"
    return PyTorchFileWriter


def _mapped(file: Any) -> mmap.mmap | None:
    is_file = isinstance(file, io.BufferedReader) and isinstance(file.raw, io.FileIO)
    if not is_file or file.tell() or os.fstat(file.fileno()).st_size < _MAPPED_FROM:
        return None
    return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)


def _reader(base: Any) -> type:
    class PyTorchFileReader(base):  # type: ignore[misc]
        def __init__(self, file: Any) -> None:
            self._pages = _mapped(file) if process.plan.shape_only else None
            super().__init__(file)

        def get_storage_from_record(self, name: str, size: int, dtype: Any) -> Any:
            if not process.plan.shape_only or size <= HEAVY or isinstance(dtype, torch.dtype):
                return super().get_storage_from_record(name, size, dtype)
            if self.has_record(name + _IS_STUB):
                return torch.empty(0, dtype=torch.uint8, device="cpu").set_(
                    storages.new_hollow(size)
                )
            if self._pages is None:
                return super().get_storage_from_record(name, size, dtype)
            start = self.get_record_offset(name)
            return torch.frombuffer(self._pages, dtype=torch.uint8, count=size, offset=start)

    return PyTorchFileReader


def _load(real: Call, /, *args: Any, **kwargs: Any) -> Any:
    """torch's own mapping would look for a hollow tensor's bytes in the file."""
    return real(
        *args,
        **({**kwargs, "mmap": False} if process.plan.shape_only and kwargs.get("mmap") else kwargs),
    )


PATCHES = [
    replace("torch", "_C.PyTorchFileWriter", _writer),
    replace("torch", "_C.PyTorchFileReader", _reader),
    wrap("torch", "load", _load, also_in="torch.serialization"),
]
