"""Note device tensors that leave for another process or thread."""

from __future__ import annotations

import sys
from typing import Any

from ...evidence.devices import HandOff, Route
from ..core import events, frames, patching
from ..core.patching import Call, wrap
from ..core.process import process
from ..introspect import object_graph, values
from .context import context

_NAMED = 5


def on_device(roots: dict[str, Any]) -> list[object_graph.Held]:
    if not context.kind:
        return []
    return [held for held in object_graph.walk(roots) if values.device_of(held.value) is not None]


def note(via: Route, roots: dict[str, Any], method: str = "") -> None:
    if not context.initialised or process.is_examining():
        return
    place = frames.caller()
    if place is None or not context.is_new(via, place.file, place.line):
        return
    paths = [held.path for held in on_device(roots)[:_NAMED]]
    process.emit(
        HandOff(via, context.kind, context.simulated, place, method, paths, context.version)
    )


def _on_child(child: Any, given: dict[str, Any]) -> None:
    if context.kind and not process.scanning:
        context.note_child_start()
        note("process", given, getattr(child, "_start_method", None) or _default_method())


def _default_method() -> str:
    multiprocessing = sys.modules["multiprocessing"]
    chosen = multiprocessing.get_start_method(allow_none=True)
    return str(chosen or multiprocessing.get_all_start_methods()[0])


def _put(real: Call, queue: Any, item: Any, *args: Any, **kwargs: Any) -> Any:
    if context.initialised and on_device({"item": item}):
        is_forked = getattr(queue._rlock._semlock, "name", None) is None
        note("queue", {"item": item}, "fork" if is_forked else "spawn")
    return real(queue, item, *args, **kwargs)


def _start_thread(real: Call, thread: Any) -> None:
    if context.initialised and frames.definition_of(getattr(thread, "_target", None) or thread.run):
        roots = {"args": getattr(thread, "_args", ()), "kwargs": getattr(thread, "_kwargs", {})}
        note("thread", roots)
    real(thread)


def install() -> None:
    events.child_starting.add(_on_child)
    patching.install(
        wrap("multiprocessing.queues", "Queue.put", _put),
        wrap("multiprocessing.queues", "SimpleQueue.put", _put),
        wrap("threading", "Thread.start", _start_thread),
    )
