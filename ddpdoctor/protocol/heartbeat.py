"""What a process is loading right now, in a shared page that outlives a crash."""

from __future__ import annotations

import mmap
import os
import struct
import time
from os import open as _open

from ..evidence.base import Failure
from ..evidence.loaders import Stage, TrialEnded

_SIZE = 8192
_HEAD = struct.Struct("dqq")  # time of the last beat, stage, position
_FILES = struct.Struct("qq")  # the position that the names below belong to, and their bytes
_NAMES = _HEAD.size + _FILES.size
STAGES: tuple[Stage, ...] = ("idle", "start", "init", "sample", "collate", "sampler")
IDLE, START, INIT, SAMPLE, COLLATE, SAMPLER = range(len(STAGES))


class Heartbeat:
    def __init__(self, path: str | None = None) -> None:
        """With no path, the page is shared with forked children only."""
        # For a stream: the shard that an earlier sample opened is this sample's too.
        self.keeps_last_file = False
        if path is None:
            self._page = mmap.mmap(-1, _SIZE)
            return
        descriptor = _open(path, os.O_RDWR | os.O_CREAT, 0o600)
        try:
            os.ftruncate(descriptor, _SIZE)
            self._page = mmap.mmap(descriptor, _SIZE)
        finally:
            os.close(descriptor)

    @property
    def position(self) -> memoryview:
        """Storing into its only item is the quickest way to say which sample comes next."""
        return memoryview(self._page)[_HEAD.size - 8 : _HEAD.size].cast("q")

    def beat(self, stage: int, position: int = -1) -> None:
        # Not pack_into: it clears the bytes first, and a reader would see a beat at time 0.
        self._page[: _HEAD.size] = _HEAD.pack(time.monotonic(), stage, position)
        if stage != IDLE and not self.keeps_last_file:
            _FILES.pack_into(self._page, _HEAD.size, position, 0)

    def go_on(self) -> None:
        """The same sample is still loading."""
        self._page[: _HEAD.size] = _HEAD.pack(time.monotonic(), *self.read()[1:])

    def add_file(self, path: str) -> None:
        position = _HEAD.unpack_from(self._page)[2]
        owner, used = _FILES.unpack_from(self._page, _HEAD.size)
        name, start = os.fsencode(path) + b"\0", _NAMES + (used if owner == position else 0)
        if start + len(name) <= _SIZE:
            self._page[start : start + len(name)] = name
            _FILES.pack_into(self._page, _HEAD.size, position, start + len(name) - _NAMES)

    def read(self) -> tuple[float, int, int]:
        """The time, stage and position of the last beat."""
        when, stage, position = _HEAD.unpack_from(self._page)
        return when, stage, position

    def files(self, whatever_the_position: bool = False) -> list[str]:
        owner, used = _FILES.unpack_from(self._page, _HEAD.size)
        if not used:
            return []
        is_current = owner == self.read()[2] or whatever_the_position or self.keeps_last_file
        names = self._page[_NAMES : _NAMES + used * is_current].split(b"\0")[:-1]
        return list(dict.fromkeys(map(os.fsdecode, names)))

    def describe_death(self, result: TrialEnded, failure: Failure) -> TrialEnded:
        """Fill in the result of a trial whose process died after this, its last beat."""
        _, stage, position = self.read()
        result.outcome, result.stage, result.failure = "crash", STAGES[stage], failure
        result.index, result.files = position if position >= 0 else None, self.files()
        return result

    def close(self) -> None:
        self._page.close()
