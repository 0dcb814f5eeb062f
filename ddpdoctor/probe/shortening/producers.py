"""End a thread that reads a loader into a queue, once the loop that emptied the queue is cut."""

from __future__ import annotations

import sys
import threading
from typing import Any
from weakref import WeakSet

from ..core import patching
from ..core.patching import Call, wrap
from ..core.process import process
from ..core.progress import progress

_FULL_SECONDS = 0.5

_producers: WeakSet[threading.Thread] = WeakSet()
_awaited: WeakSet[threading.Thread] = WeakSet()


def note_batch() -> None:
    _producers.add(threading.current_thread())


def _put(real: Call, self: Any, item: Any, block: bool = True, timeout: Any = None) -> Any:
    thread = threading.current_thread()
    if not block or timeout is not None or thread not in _producers:
        return real(self, item, block, timeout)
    while True:
        try:
            return real(self, item, True, _FULL_SECONDS)
        except sys.modules["queue"].Full:
            if progress.cut_short and (thread in _awaited or progress.has_finished()):
                raise SystemExit from None  # ends this thread alone, and silently


def _join(real: Call, thread: threading.Thread, /, *args: Any, **kwargs: Any) -> Any:
    if thread not in _producers or process.is_in_background():
        return real(thread, *args, **kwargs)
    _awaited.add(thread)
    try:
        return real(thread, *args, **kwargs)
    finally:
        _awaited.discard(thread)


def install() -> None:
    patching.install(wrap("queue", "Queue.put", _put), wrap("threading", "Thread.join", _join))
