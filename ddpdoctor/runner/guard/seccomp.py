"""The filter that decides, inside the kernel, which of the job's system calls reach the tracer."""

from __future__ import annotations

import ctypes
import errno
import mmap
import os
import struct
from collections.abc import Iterable

from ...protocol.guard import UNTRAPPED, UNTRAPPED_LISTING
from .abi import ABI, LAST_KNOWN_CALL

WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
EMPTY_PATH = 0x1000
_LOAD, _EQUAL, _GREATER, _ANY_BIT, _RETURN = 0x20, 0x15, 0x25, 0x45, 0x06
_ALLOW, _TRACE, _FAIL = 0x7FFF0000, 0x7FF00000, 0x00050000
_NO_NEW_PRIVILEGES, _SET_SECCOMP, _FILTER_MODE = 38, 22, 2
_NUMBER, _ARCHITECTURE = 0, 4
# Programs fall back to older calls where these are missing.
_MISSING = ("io_uring_setup", "openat2", "open_by_handle_at", "pidfd_send_signal")
_SET_LOCK = (6, 7, 37, 38)
# What chattr sends.
_SET_FLAGS, _SET_ATTRIBUTES = 0x40086602, 0x401C5820
Step = tuple[int, int, int, int]


def _if(test: int, argument: int, value: int, then: int, high: bool = False) -> list[Step]:
    load = (_LOAD, 0, 0, 16 + 8 * argument + 4 * high)
    return [load, (test, 0, 1, value & 0xFFFFFFFF), (_RETURN, 0, 0, then)]


def _unless_bit(argument: int, bit: int, then: int) -> list[Step]:
    return [(_LOAD, 0, 0, 16 + 8 * argument), (_ANY_BIT, 1, 0, bit), (_RETURN, 0, 0, then)]


def _rules(trapped: Iterable[str]) -> dict[str, list[Step]]:
    trace, allow = [(_RETURN, 0, 0, _TRACE)], [(_RETURN, 0, 0, _ALLOW)]
    by_the_probe = _if(_EQUAL, 0, UNTRAPPED, _ALLOW)
    has_address = _if(_ANY_BIT, 4, -1, _TRACE) + _if(_ANY_BIT, 4, -1, _TRACE, high=True)
    special = {
        "openat": _if(_ANY_BIT, 2, WRITING, _TRACE) + by_the_probe + trace,
        # With this flag and no name it is an fstat, which concerns an open file.
        "newfstatat": _if(_EQUAL, 3, EMPTY_PATH, _ALLOW) + by_the_probe + trace,
        "readlinkat": by_the_probe + trace,
        "getdents64": _if(_EQUAL, 2, UNTRAPPED_LISTING, _ALLOW) + trace,
        "mmap": _unless_bit(2, mmap.PROT_WRITE, _ALLOW)
        + _unless_bit(3, mmap.MAP_SHARED, _ALLOW)
        + trace,
        "fcntl": [step for lock in _SET_LOCK for step in _if(_EQUAL, 1, lock, _TRACE)] + allow,
        "sendto": has_address + allow,
    }
    rules = {name: special.get(name, trace) for name in trapped}
    rules.update({name: [(_RETURN, 0, 0, _FAIL | errno.ENOSYS)] for name in _MISSING})
    # A failure with no error number is a success that does nothing.
    rules["ioctl"] = _if(_EQUAL, 1, _SET_FLAGS, _FAIL) + _if(_EQUAL, 1, _SET_ATTRIBUTES, _FAIL)
    rules["ioctl"] += allow
    return rules


def program(trapped: Iterable[str]) -> list[Step]:
    missing = (_RETURN, 0, 0, _FAIL | errno.ENOSYS)
    steps = [(_LOAD, 0, 0, _ARCHITECTURE), (_EQUAL, 1, 0, ABI.audit_number), missing]
    # A call that is newer than this table might change a file.
    steps += [(_LOAD, 0, 0, _NUMBER), (_GREATER, 0, 1, LAST_KNOWN_CALL), missing]
    for name, rule in _rules(trapped).items():
        if name in ABI.calls:
            steps += [(_EQUAL, 0, len(rule), ABI.calls[name]), *rule]
    return [*steps, (_RETURN, 0, 0, _ALLOW)]


def load(steps: list[Step]) -> None:
    """For this process and all that it starts. Without a tracer, the trapped calls fail."""
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    header = struct.pack("HP", len(steps), ctypes.addressof(code))
    prctl = ctypes.CDLL(None, use_errno=True).prctl
    if prctl(_NO_NEW_PRIVILEGES, 1, 0, 0, 0) or prctl(_SET_SECCOMP, _FILTER_MODE, header, 0, 0):
        raise OSError(ctypes.get_errno(), f"seccomp: {os.strerror(ctypes.get_errno())}")
