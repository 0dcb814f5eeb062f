"""The calls in which torch opens files in C++."""

from __future__ import annotations

from typing import Any

from ...core.patching import Call, replace, wrap
from ...guard import native


def _file_writer(base: Any) -> type:
    class PyTorchFileWriter(base):  # type: ignore[misc]
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            native.translating(native.for_writing, 0, "filename")(super().__init__, *args, **kwargs)

    PyTorchFileWriter.__module__, PyTorchFileWriter.__qualname__ = "torch._C", "PyTorchFileWriter"
    return PyTorchFileWriter


def _load(real: Call, /, *args: Any, **kwargs: Any) -> Any:
    if kwargs.get("mmap"):
        return native.translating(native.for_reading, 0, "f")(real, *args, **kwargs)
    return real(*args, **kwargs)


PATCHES = [
    replace("torch", "_C.PyTorchFileWriter", _file_writer),
    native.writing("torch", "jit.ScriptModule.save", 1, "f"),
    native.writing("torch", "jit.RecursiveScriptModule.save", 1, "f"),
    native.writing("torch", "autograd.profiler.profile.export_chrome_trace", 1, "path"),
    native.reading("torch", "jit.load", 0, "f"),
    wrap("torch", "load", _load),
    native.reading("torch.export", "load", 0, "f"),
]
