"""The guard's backstop: the kernel refuses every write outside the allowed folders."""

from __future__ import annotations

import ctypes
import os
import struct
import sys

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_VERSION = 1
_NO_NEW_PRIVILEGES = 38
_WRITE_FILE = 1 << 1
_REMOVE_AND_MAKE = sum(1 << bit for bit in range(4, 13))
_REFER, _TRUNCATE = 1 << 13, 1 << 14
_SCOPE_SIGNALS = 1 << 1


def version() -> int:
    """0 where the kernel or the container does not offer Landlock."""
    if sys.platform != "linux":
        return 0
    return max(0, int(ctypes.CDLL(None).syscall(_CREATE_RULESET, None, 0, _ASK_VERSION)))


def is_usable() -> bool:
    # The first version forbids all moves between folders, even allowed ones.
    return version() >= 2


def restrict_writes(folders: list[str]) -> None:
    """For this process and all that it starts; they also cannot signal any other process."""
    libc, level = ctypes.CDLL(None, use_errno=True), version()
    file_rights = _WRITE_FILE | (_TRUNCATE if level >= 3 else 0)
    rights = file_rights | _REMOVE_AND_MAKE | _REFER
    handled = (
        struct.pack("QQQ", rights, 0, _SCOPE_SIGNALS) if level >= 6 else struct.pack("Q", rights)
    )
    ruleset = _checked(libc.syscall(_CREATE_RULESET, handled, ctypes.c_size_t(len(handled)), 0))
    allowed = dict.fromkeys(folders, rights) | {"/dev/shm": rights}
    for folder, access in ({"/dev": file_rights, "/proc": file_rights} | allowed).items():
        if os.path.isdir(folder):
            descriptor = os.open(folder, os.O_PATH)
            _checked(libc.syscall(_ADD_RULE, ruleset, 1, struct.pack("=Qi", access, descriptor), 0))
            os.close(descriptor)
    _checked(libc.prctl(_NO_NEW_PRIVILEGES, 1, 0, 0, 0))
    _checked(libc.syscall(_RESTRICT_SELF, ruleset, 0))
    os.close(ruleset)


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), f"Landlock: {os.strerror(ctypes.get_errno())}")
    return result
