"""The files that this process has open, whose positions a forked child would share."""

from __future__ import annotations

import contextlib
import fcntl
import os
import posix
import resource
import stat

from . import state
from .guard import files

_FOLDER = "/proc/self/fd" if os.path.isdir("/proc/self/fd") else "/dev/fd"


def all_open() -> list[int]:
    return [int(name) for name in posix.listdir(_FOLDER)]


def name_of(descriptor: int) -> str:
    try:
        return files.resolved(descriptor)
    except OSError:
        return ""


def is_locked(descriptor: int) -> bool:
    with contextlib.suppress(OSError), open(f"/proc/self/fdinfo/{descriptor}", "rb") as facts:
        return b"\nlock:" in facts.read()
    return False


def count() -> int:
    """Apart from tensors in shared memory, which come and go."""
    try:
        return sum(not _is_tensor(descriptor) for descriptor in all_open())
    except OSError:
        return resource.getrlimit(resource.RLIMIT_NOFILE)[0]  # none was left to look with


def _is_tensor(descriptor: int) -> bool:
    try:
        return posix.readlink(f"{_FOLDER}/{descriptor}").startswith("/dev/shm/torch_")
    except OSError:
        return False


def readable_files() -> dict[int, int]:
    """The position of each regular file that the job has open for reading."""
    positions = {}
    for descriptor in all_open():
        with contextlib.suppress(OSError):
            is_readable = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE != os.O_WRONLY
            if descriptor > 2 and is_readable and stat.S_ISREG(os.fstat(descriptor).st_mode):
                name = name_of(descriptor)
                is_ours = os.path.dirname(name) in (state.folder.root, state.folder.notes)
                if not is_ours and not name.startswith("/dev/shm/torch_"):
                    positions[descriptor] = os.lseek(descriptor, 0, os.SEEK_CUR)
    return positions


def stop_sharing_positions() -> None:
    """After a fork: give each inherited file a position of its own."""
    for descriptor, position in readable_files().items():
        with contextlib.suppress(OSError):
            flags = fcntl.fcntl(descriptor, fcntl.F_GETFL) & (os.O_ACCMODE | os.O_APPEND)
            own = posix.open(f"/proc/self/fd/{descriptor}", flags)
            os.lseek(own, position, os.SEEK_SET)
            os.dup2(own, descriptor, inheritable=False)
            os.close(own)
