"""What the job is doing in this thread when a kernel is called."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any

from .....evidence.full_size import Part
from ....core.patching import Call, wrapping


class _Doing(threading.local):
    # In a model's forward pass, or in a backward pass.
    runs_model = False
    # What is made now would be on the device. None where that follows from the inputs.
    on_device: bool | None = None
    # What it is for, where the inputs do not show that.
    part: Part | None = None
    # A GPU's kernel would not make what the CPU's makes now.
    is_uncounted = False

    def begin(self, part: Part | None) -> None:
        self.part = part

    def place(self, on_device: bool | None) -> bool | None:
        """Returns what held before. It is quicker than `meanwhile`."""
        before, self.on_device = self.on_device, on_device
        return before


now = _Doing()
# Not by thread, as libraries load weights with a pool of them.
_loading_weights: list[bool] = []


@contextlib.contextmanager
def meanwhile(**changes: Any) -> Iterator[None]:
    before = {name: getattr(now, name) for name in changes}
    vars(now).update(changes)
    try:
        yield
    finally:
        vars(now).update(before)


def loading_weights(method: Any) -> Any:
    """In the place of a class method whose large tensors are all weights."""

    def call(real: Call, /, *args: Any, **kwargs: Any) -> Any:
        _loading_weights.append(True)
        try:
            return real(*args, **kwargs)
        finally:
            _loading_weights.pop()

    return classmethod(wrapping(method.__func__, call))


def is_loading_weights() -> bool:
    return bool(_loading_weights)


def is_building_model() -> bool:
    """Whether the nearest constructor on the stack is a module's, and so not a dataset's."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        code = frame.f_code
        if code.co_name == "__init__" and code.co_argcount:
            owner = frame.f_locals.get(code.co_varnames[0])
            return issubclass(type(owner), sys.modules["torch"].nn.Module)
        frame = frame.f_back
    return False
