"""The files that this process has open, whose positions a forked child would share."""

from __future__ import annotations

import contextlib
import fcntl
import os
import posix
import resource
import stat
import sys

from ...protocol.guard import UNTRAPPED
from ..core.process import process
from ..core.registry import Registry
from . import folders

# How the names of the files begin in which a framework shares tensors between processes.
TENSOR_FILES: Registry[str] = Registry()
_FOLDER = "/proc/self/fd" if os.path.isdir("/proc/self/fd") else "/dev/fd"


def all_open() -> list[int]:
    return [int(name) for name in folders.names_in(_FOLDER)]


def real_path(descriptor: int) -> str:
    if sys.platform == "darwin":
        return os.fsdecode(fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(1024)).rstrip(b"\0"))
    return posix.readlink(f"/proc/self/fd/{descriptor}", dir_fd=UNTRAPPED)


def is_tensor_file(path: str) -> bool:
    return path.startswith(tuple(TENSOR_FILES))


def name_of(descriptor: int) -> str:
    """As the job knows the file, also where the guard has diverted it."""
    try:
        return real_path(descriptor).removeprefix(process.folder.layer)
    except OSError:
        return ""


def is_locked(descriptor: int) -> bool:
    with contextlib.suppress(OSError), open(f"/proc/self/fdinfo/{descriptor}", "rb") as facts:
        return b"\nlock:" in facts.read()
    return False


def count() -> int:
    """How many descriptors are open, apart from those of shared tensors, which come and go."""
    try:
        return sum(not _is_tensor(descriptor) for descriptor in all_open())
    except OSError:
        # Listing them takes one, and none is left.
        return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def _is_tensor(descriptor: int) -> bool:
    try:
        return is_tensor_file(real_path(descriptor))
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
                is_ours = os.path.dirname(name) in (process.folder.root, process.folder.notes)
                if not is_ours and not is_tensor_file(name):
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
