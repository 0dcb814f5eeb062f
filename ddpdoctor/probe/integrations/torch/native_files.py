"""The calls in which torch opens files in C++."""

from __future__ import annotations

from typing import Any

from ...core.patching import replace
from ...guard import files, native


def _file_writer(base: Any) -> type:
    class PyTorchFileWriter(base):  # type: ignore[misc]
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            native.noting(files.note_overwrite, 0, "filename")(super().__init__, *args, **kwargs)

    PyTorchFileWriter.__module__, PyTorchFileWriter.__qualname__ = "torch._C", "PyTorchFileWriter"
    return PyTorchFileWriter


PATCHES = [
    replace("torch", "_C.PyTorchFileWriter", _file_writer),
    native.writing("torch", "jit.ScriptModule.save", 1, "f"),
    native.writing("torch", "jit.RecursiveScriptModule.save", 1, "f"),
    native.reading("torch", "jit.load", 0, "f"),
    native.reading("torch.export", "load", 0, "f"),
]
