"""What a diagnosis reads besides the records: the job's folder, and a little of its source.

A live run reads these from the disk. Saved evidence carries them, and its diagnosis reads no file.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TypeVar

from .evidence.base import Frame

T = TypeVar("T")


@dataclass
class Origin:
    folder: str
    # Both by "file:line": the line itself, and the checks that a comment ignores there.
    lines: dict[str, str] = field(default_factory=dict)
    ignores: dict[str, list[str]] = field(default_factory=dict)


# The origin in force, and whether it is still being filled from the disk.
_current: ContextVar[tuple[Origin, bool] | None] = ContextVar("origin", default=None)


@contextlib.contextmanager
def _using(origin: Origin, is_recording: bool) -> Iterator[Origin]:
    previous = _current.set((origin, is_recording))
    try:
        yield origin
    finally:
        _current.reset(previous)


def recording() -> contextlib.AbstractContextManager[Origin]:
    """Note what is read from the disk meanwhile."""
    return _using(Origin(os.getcwd()), is_recording=True)


def replaying(origin: Origin) -> contextlib.AbstractContextManager[Origin]:
    """Answer from `origin` alone meanwhile."""
    return _using(origin, is_recording=False)


def folder() -> str:
    current = _current.get()
    return current[0].folder if current else os.getcwd()


def line_at(place: Frame, read: Callable[[Frame], str]) -> str:
    return _look_up(lambda origin: origin.lines, place, read) or ""


def ignores_at(place: Frame, read: Callable[[Frame], list[str]]) -> list[str]:
    return _look_up(lambda origin: origin.ignores, place, read) or []


def _look_up(
    table_of: Callable[[Origin], dict[str, T]], place: Frame, read: Callable[[Frame], T]
) -> T | None:
    current = _current.get()
    if current is None:
        return read(place)
    origin, is_recording = current
    table, key = table_of(origin), f"{place.file}:{place.line}"
    if is_recording and (found := read(place)):
        table[key] = found
    return table.get(key)
