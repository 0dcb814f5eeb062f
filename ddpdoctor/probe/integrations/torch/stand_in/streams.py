"""Streams and events. The stand-in does all its work at once, so there is nothing to wait for."""

from __future__ import annotations

import sys
import time
from typing import Any

import torch

from ....devices.context import context
from . import marks


class Event(getattr(torch, "Event", object)):  # type: ignore[misc]
    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return super().__new__(cls, **({"device": "cpu"} if hasattr(torch, "Event") else {}))

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._time = 0.0

    def record(self, stream: Any = None) -> None:
        context.use()
        self._time = time.perf_counter()

    def elapsed_time(self, end: Event) -> float:
        return (end._time - self._time) * 1000

    def query(self) -> bool:
        return True

    def wait(self, stream: Any = None) -> None:
        context.use()

    synchronize = wait


class Stream(torch.Stream):  # type: ignore[misc]
    cuda_stream = 0

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return super().__new__(cls, stream_id=0, device_index=0, device_type=0)

    def __init__(self, device: Any = None, priority: int = 0, **options: Any) -> None:
        context.use()
        self._device, self.priority = marks.named_by(marks.index_of(device)), priority

    @property
    def device(self) -> Any:
        return self._device

    def __enter__(self) -> Stream:
        return self

    def __exit__(self, *details: object) -> None:
        return None

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record(self)
        return event

    def query(self) -> bool:
        return True

    def synchronize(self, other: Any = None) -> None:
        context.use()

    wait_stream = wait_event = synchronize


def current(device: Any = None) -> Stream:
    return Stream(device)


# In torch 2.4, the compiler insists that a device's classes derive from these.
_bases = sys.modules.get("torch._streambase")
for _name, _cls in (("_EventBase", Event), ("_StreamBase", Stream)):
    if hasattr(getattr(_bases, _name, None), "register"):
        getattr(_bases, _name).register(_cls)
