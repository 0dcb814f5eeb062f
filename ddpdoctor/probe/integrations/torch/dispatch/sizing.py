"""Notice, before the time or the memory is spent, that the model is too much for this machine."""

from __future__ import annotations

import contextlib
import os
import time
import weakref
from typing import Any

import torch

from .....evidence.units import size_text
from ....core.patching import Call, wrap
from ....introspect import usage
from ....training import too_large
from ..shape_only import outlines
from . import doing, low_precision
from .operators import Args, Kwargs, Operator, is_heavy

# With smaller inputs, a kernel's result is not worth working out beforehand.
_LARGE = 1 << 22

# By the id of each living layer, the bytes of its heavy parameters.
_weights: dict[int, dict[str, int]] = {}


class _Pass:
    """A forward pass and the backward pass after it."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self.resident_before: int | None = None


_current = _Pass()


def begin_pass() -> None:
    _current.seconds, _current.resident_before = 0.0, None


def note_parameter(module: Any, name: str, parameter: Any) -> None:
    """A layer registers it before it initialises it, so its memory has not been touched yet."""
    if not is_heavy(parameter):
        return
    if id(module) not in _weights:
        weakref.finalize(module, _weights.pop, id(module), None)
    _weights.setdefault(id(module), {})[name] = parameter.numel() * parameter.element_size()
    most = too_large.most_weights()
    if sum(size for sizes in list(_weights.values()) for size in sizes.values()) > most:
        too_large.give_up(f"its weights take more than {size_text(most)}")


def _require_room(operator: Operator, args: Args, kwargs: Kwargs, inputs: list[Any]) -> None:
    needed = 0
    if inputs:
        resident = usage.private_memory(os.getpid())
        _current.resident_before = _current.resident_before or resident
        needed = resident - _current.resident_before
    if not inputs or any(tensor.numel() > _LARGE for tensor in inputs):
        outline = outlines.of(operator, args, kwargs)
        needed += outline.new_bytes if outline else 0
    if needed > too_large.most_working_memory():
        too_large.give_up(
            f"its tensors take more than {size_text(too_large.most_working_memory())}"
        )


def run(operator: Operator, args: Args, kwargs: Kwargs, inputs: list[Any]) -> Any:
    if not inputs:
        if outlines.asked_elements(args) > _LARGE and (
            doing.now.on_device or doing.now.runs_model or doing.is_building_model()
        ):
            _require_room(operator, args, kwargs, inputs)
        return operator.call(*args, **kwargs)
    is_models = doing.now.runs_model or any(tensor.requires_grad for tensor in inputs)
    if operator.is_collective or not (is_models and any(map(is_heavy, inputs))):
        return low_precision.run(operator, args, kwargs, inputs)
    _require_room(operator, args, kwargs, inputs)
    # Not by the clock, which also counts what else this machine is busy with.
    started = time.thread_time()
    result = low_precision.run(operator, args, kwargs, inputs)
    if doing.now.runs_model or torch.is_grad_enabled():  # so neither initialising nor stepping
        _current.seconds += time.thread_time() - started
    if _current.seconds > too_large.SLOW_SECONDS:
        too_large.give_up(f"one batch takes it more than {too_large.SLOW_SECONDS:g} s")
    return result


def _load(real: Call, /, *args: Any, **kwargs: Any) -> Any:
    with contextlib.suppress(OSError, TypeError, ValueError):
        size = os.path.getsize(args[0] if args else kwargs.get("f", ""))
        if size > too_large.most_to_load() and not kwargs.get("mmap"):
            too_large.give_up(f"it loads a file of {size_text(size)}")
    return real(*args, **kwargs)


PATCHES = [wrap("torch", "load", _load, also_in="torch.serialization")]
