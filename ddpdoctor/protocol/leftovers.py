"""Remove what a job leaves behind: its scratch folder, and a killed process's shared memory."""

from __future__ import annotations

import contextlib
import os
import posix
import shutil
from collections.abc import Iterable

_FOLDER = "/dev/shm"


def remove_shared_memory(pids: Iterable[int]) -> None:
    """Paddle, and torch's file_system strategy, name it after the process that made it."""
    prefixes = tuple(f"{framework}_{pid}_" for pid in pids for framework in ("paddle", "torch"))
    with contextlib.suppress(OSError):
        for name in (name for name in posix.listdir(_FOLDER) if name.startswith(prefixes)):
            with contextlib.suppress(OSError):
                posix.unlink(f"{_FOLDER}/{name}")


def remove_folder(folder: str) -> None:
    for parent, folders, _ in os.walk(folder):
        for path in (os.path.join(parent, name) for name in folders):
            if not os.path.islink(path):
                with contextlib.suppress(OSError):
                    os.chmod(path, 0o700)
    shutil.rmtree(folder, ignore_errors=True)
