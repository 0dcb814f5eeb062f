"""A file or an archive's member that is to be decoded, and the limits on what it unpacks to."""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
from dataclasses import dataclass
from typing import IO, Any

from ....evidence.units import size_text
from ...core import events
from .faults import NotDecoded

# The most that is held in memory: an image, a member that its decoder must seek in, or a line.
MOST_HELD = 1 << 30
# A file may unpack to so many times its size, or to `_ALWAYS_UNPACKED` if that is more.
_MOST_RATIO, _ALWAYS_UNPACKED = 200, 2 << 30
BLOCK = 4 << 20


@dataclass
class Item:
    name: str
    file: IO[bytes]
    size: int
    # Empty for a member.
    path: str = ""
    # The archive that it is in.
    within: Item | None = None
    unpacked: int = 0

    @property
    def extension(self) -> str:
        return os.path.splitext(self.name)[1].lower()

    @property
    def depth(self) -> int:
        return self.within.depth + 1 if self.within else 0

    def at(self, offset: int, count: int) -> bytes:
        """Leaves the file at its start, for the decoder."""
        self.file.seek(max(offset, 0))
        data = self.file.read(count)
        self.file.seek(0)
        return data

    def will_unpack(self, size: int) -> None:
        """Count it against the outermost file's limit, before the work is done."""
        if self.within is not None:
            self.within.will_unpack(size)
            return
        self.unpacked += size
        if self.unpacked > max(_ALWAYS_UNPACKED, _MOST_RATIO * self.size):
            raise Unending(
                f"beyond the limit: a file may unpack to {size_text(_ALWAYS_UNPACKED)}, "
                f"or to {_MOST_RATIO} times its size"
            )


class Unending(NotDecoded):
    """Nothing more of the outermost file is decoded."""


def require_room(size: int) -> None:
    if size > MOST_HELD:
        raise NotDecoded(
            f"beyond the limit: at most {size_text(MOST_HELD)} is decoded in one piece"
        )


def goes_on() -> None:
    """A long file is no hang, as long as its pieces keep coming."""
    events.sample_progressed.emit()


def read_through(file: IO[bytes]) -> int:
    total = 0
    while block := file.read(BLOCK):
        total += len(block)
        goes_on()
    return total


@functools.cache
def library(name: str) -> Any:
    """None unless it is installed, along with the native library that it loads."""
    with contextlib.suppress(ImportError, OSError):
        return importlib.import_module(name)
    return None
