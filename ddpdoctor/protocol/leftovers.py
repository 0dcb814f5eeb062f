"""Shared memory that outlives a process which was killed."""

from __future__ import annotations

import contextlib
import posix
from collections.abc import Iterable

_FOLDER = "/dev/shm"


def remove_shared_memory(pids: Iterable[int]) -> None:
    """Paddle, and torch's file_system strategy, name it after the process that made it."""
    prefixes = tuple(f"{framework}_{pid}_" for pid in pids for framework in ("paddle", "torch"))
    with contextlib.suppress(OSError):
        for name in (name for name in posix.listdir(_FOLDER) if name.startswith(prefixes)):
            with contextlib.suppress(OSError):
                posix.unlink(f"{_FOLDER}/{name}")
