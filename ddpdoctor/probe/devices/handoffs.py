"""Note device tensors that leave for another process or thread, and keep their marks on the way."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from typing import Any

from ...evidence.devices import HandOff
from .. import frames, holdings, state, values
from ..hooks import when_imported, wrap
from . import context, marks

Call = Callable[..., Any]
_NAMED = 5


def on_device(roots: dict[str, Any]) -> list[holdings.Held]:
    if not context.kind:
        return []
    tensors = (held for held in holdings.walk(roots) if values.is_tensor(held.value))
    return [held for held in tensors if marks.device_of(held.value) is not None]


def _note(via: str, roots: dict[str, Any], method: str = "") -> None:
    if not context.initialised or state.is_loading() or state.scanning:
        return
    place = frames.caller()
    if place is None or not context.is_new(via, place.file, place.line):
        return
    paths = [held.path for held in on_device(roots)[:_NAMED]]
    state.emit(HandOff(via, context.kind, context.simulated, place, method, paths, context.version))


def note_process(process: Any, given: dict[str, Any]) -> None:
    context.started_at = frames.caller()
    _note("process", given, getattr(process, "_start_method", None) or _default_method())


def _default_method() -> str:
    multiprocessing = sys.modules["multiprocessing"]
    chosen = multiprocessing.get_start_method(allow_none=True)
    return str(chosen or multiprocessing.get_all_start_methods()[0])


def _put(real: Call, queue: Any, item: Any, *args: Any, **kwargs: Any) -> Any:
    if context.initialised and on_device({"item": item}):
        is_forked = getattr(queue._rlock._semlock, "name", None) is None
        _note("queue", {"item": item}, "fork" if is_forked else "spawn")
    return real(queue, item, *args, **kwargs)


def _share_memory(real: Call, tensor: Any) -> Any:
    if context.initialised and marks.device_of(tensor) is not None:
        _note("share_memory_", {"the tensor": tensor})
        if context.simulated:
            return tensor
    return real(tensor)


def _start_thread(real: Call, thread: Any) -> None:
    if context.initialised and frames.definition_of(getattr(thread, "_target", None) or thread.run):
        roots = {"args": getattr(thread, "_args", ()), "kwargs": getattr(thread, "_kwargs", {})}
        _note("thread", roots)
    real(thread)


def _rebuild(device: str, rebuild: Call, arguments: tuple[Any, ...]) -> Any:
    """In the process that receives it, which needs a context of its own to open it."""
    context.use()
    tensor = rebuild(*arguments)
    with values.plain_torch():
        marks.write(marks.storage_of(tensor), sys.modules["torch"].device(device))
    return tensor


def _keeping_mark(reduce: Call) -> Call:
    def reduce_with_mark(tensor: Any) -> Any:
        device = marks.device_of(tensor) if context.simulated and context.opened else None
        return reduce(tensor) if device is None else (_rebuild, (str(device), *reduce(tensor)))

    return reduce_with_mark


def _patch_queues(queues: Any) -> None:
    wrap(queues.Queue, "put", _put)
    wrap(queues.SimpleQueue, "put", _put)


def install(torch: Any) -> None:
    from multiprocessing.reduction import ForkingPickler

    reducers = ForkingPickler._extra_reducers  # type: ignore[attr-defined]
    for cls in (torch.Tensor, torch.nn.Parameter):
        ForkingPickler.register(cls, _keeping_mark(reducers[cls]))
    when_imported("multiprocessing.queues", _patch_queues)
    wrap(torch.Tensor, "share_memory_", _share_memory)
    wrap(threading.Thread, "start", _start_thread)
