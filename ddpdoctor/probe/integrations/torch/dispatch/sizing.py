"""Notice, before the time or the memory is spent, that the model is too much for this machine."""

from __future__ import annotations

import contextlib
import os
import time
import weakref
from typing import Any

from .....evidence.units import size_text
from ....core.patching import Call, wrap
from ....core.process import process
from ....introspect import usage
from ....training import too_large
from ..shape_only import outlines
from . import doing, low_precision
from .operators import Args, Kwargs, Operator, is_heavy

# With smaller inputs, a kernel's result is not worth working out beforehand.
_LARGE = 1 << 22
# A pass holds at least about this many results of the size of its largest.
_RESULTS_KEPT = 4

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
        needed += (
            outline.new_bytes * (_RESULTS_KEPT if doing.now.runs_model else 1) if outline else 0
        )
    if needed > too_large.most_working_memory():
        too_large.give_up(
            f"its tensors take more than {size_text(too_large.most_working_memory())}"
        )


def looks_before(operator: Operator, args: Args, kwargs: Kwargs, inputs: list[Any]) -> bool:
    """Give up if this kernel would take too much memory. True if it is the model's heavy work."""
    if inputs:
        is_models = doing.now.runs_model or any(tensor.requires_grad for tensor in inputs)
        is_heavy_work = is_models and not operator.is_collective and any(map(is_heavy, inputs))
    else:
        is_heavy_work = outlines.asked_elements(args) > _LARGE and (
            doing.now.on_device or doing.now.runs_model or doing.is_building_model()
        )
    if is_heavy_work:
        _require_room(operator, args, kwargs, inputs)
    return is_heavy_work


def timed(operator: Operator, args: Args, kwargs: Kwargs, inputs: list[Any]) -> Any:
    # Not by the clock, which also counts what else this machine is busy with.
    started = time.thread_time()
    result = low_precision.run(operator, args, kwargs, inputs)
    if doing.now.runs_model:
        _current.seconds += time.thread_time() - started
    if _current.seconds > too_large.SLOW_SECONDS:
        too_large.give_up(f"one batch takes it more than {too_large.SLOW_SECONDS:g} s")
    return result


def _load(real: Call, /, *args: Any, **kwargs: Any) -> Any:
    with contextlib.suppress(OSError, TypeError, ValueError):
        size = os.path.getsize(args[0] if args else kwargs.get("f", ""))
        is_open = process.plan.shape_only is None and not kwargs.get("mmap")
        if is_open and size > too_large.most_to_load():
            too_large.give_up(f"it loads a file of {size_text(size)}")
    return real(*args, **kwargs)


PATCHES = [wrap("torch", "load", _load, also_in="torch.serialization")]
