"""See the files that a process opens, native code's included, through a seccomp listener.

It needs Linux 5.5 and no privileges. It slows every `open`, so only a second try is watched.
"""

from __future__ import annotations

import contextlib
import os
import select
import struct
import sys

# Audit architecture, the number of seccomp, and which argument of each opening call is the path.
_SYSTEM_CALLS = {
    "x86_64": (0xC000003E, 317, {2: 0, 257: 1, 437: 1}),
    "aarch64": (0xC00000B7, 277, {56: 1, 437: 1}),
}
_LOAD, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x15, 0x06
_ALLOW, _NOTIFY = 0x7FFF0000, 0x7FC00000
_NO_NEW_PRIVILEGES, _SET_FILTER, _NEW_LISTENER = 38, 1, 8
_RECEIVE, _SEND, _CONTINUE = 0xC0502100, 0xC0182101, 1
_NOTICE = struct.Struct("QIIiIQ6Q")
_CURRENT_FOLDER = -100


def listen() -> int | None:
    """From now on this process waits in each `open` until the returned descriptor is answered."""
    import ctypes

    system = os.uname()
    version = tuple(int(part) for part in system.release.split(".")[:2] if part.isdigit())
    if sys.platform != "linux" or system.machine not in _SYSTEM_CALLS or version < (5, 5):
        return None
    architecture, seccomp, calls = _SYSTEM_CALLS[system.machine]
    program = [
        (_LOAD, 0, 0, 4),
        (_JUMP_IF_EQUAL, 0, len(calls) + 1, architecture),
        (_LOAD, 0, 0, 0),
    ]
    program += [(_JUMP_IF_EQUAL, len(calls) - n, 0, call) for n, call in enumerate(calls)]
    program += [(_RETURN, 0, 0, _ALLOW), (_RETURN, 0, 0, _NOTIFY)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in program))
    libc = ctypes.CDLL(None)
    libc.prctl(_NO_NEW_PRIVILEGES, 1, 0, 0, 0)
    header = struct.pack("HP", len(program), ctypes.addressof(code))
    descriptor: int = libc.syscall(seccomp, _SET_FILTER, _NEW_LISTENER, header)
    return descriptor if descriptor >= 0 else None


def answer(listener: int) -> str | None:
    """Let one waiting call go on, and return the path that it reads."""
    import fcntl

    poll = select.poll()
    poll.register(listener, select.POLLIN)
    if not any(events & select.POLLIN for _, events in poll.poll(0)):
        return None
    notice, path = bytearray(_NOTICE.size), None
    with contextlib.suppress(OSError):  # the process may die at any moment
        fcntl.ioctl(listener, _RECEIVE, notice)
        number, pid, _, call, _, _, *arguments = _NOTICE.unpack(notice)
        with contextlib.suppress(OSError, ValueError):
            path = _path_in(pid, arguments, _SYSTEM_CALLS[os.uname().machine][2][call])
        fcntl.ioctl(listener, _SEND, struct.pack("QqiI", number, 0, 0, _CONTINUE))
    return path


def _path_in(pid: int, arguments: list[int], position: int) -> str:
    with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
        memory.seek(arguments[position])
        path = os.fsdecode(memory.read(4096).partition(b"\0")[0])
    folder = struct.unpack("i", struct.pack("I", arguments[0] & 0xFFFFFFFF))[0]
    if position == 0 or folder == _CURRENT_FOLDER or path.startswith("/"):
        return path
    return os.path.join(os.readlink(f"/proc/{pid}/fd/{folder}"), path)
