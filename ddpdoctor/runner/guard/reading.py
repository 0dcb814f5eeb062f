"""Calls that look at a file: they are sent to where its content is."""

from __future__ import annotations

import contextlib
import errno
import functools
import os
import struct

from ...protocol.view import View, error
from .abi import ABI
from .calls import CURRENT_FOLDER, Call, Operand, Outcome, Rewrite, c_string

OPERANDS = {
    **dict.fromkeys(("stat", "access", "chdir", "statfs", "getxattr", "listxattr"), Operand(0)),
    **dict.fromkeys(("lstat", "readlink", "lgetxattr", "llistxattr"), Operand(0, follows=False)),
    "newfstatat": Operand(1, 0, flags=3),
    "statx": Operand(1, 0, flags=2),
    "faccessat": Operand(1, 0),
    "faccessat2": Operand(1, 0, flags=3),
    "readlinkat": Operand(1, 0, follows=False),
    "inotify_add_watch": Operand(1),
}
# The argument that receives a file's status.
_STATUS = {"stat": 1, "lstat": 1, "newfstatat": 2, "statx": 4}


def look(view: View, call: Call, spelling: str) -> Outcome:
    operand = OPERANDS[call.name]
    place = operand.place(call, view, operand.is_followed(call, spelling), spelling)
    rewrite = operand.redirect(place, view.locate(place.path))
    node = view.node(place.path) if call.name in _STATUS else None
    if node is not None and node.is_touched and not node.is_own:
        rewrite = rewrite or Rewrite()
        twin = view.layer + place.path
        rewrite.afterwards = functools.partial(_show_changes, call, twin, node.mode)
    return rewrite


def _show_changes(call: Call, twin: str, mode: int | None, result: int) -> None:
    """A real folder keeps its inode number, which `rm -r` and `tar` compare, and gets the rest."""
    with contextlib.suppress(OSError):
        if result:
            return
        status, address = os.lstat(twin), call.arguments[_STATUS[call.name]]
        is_extended = call.name == "statx"
        times = (status.st_atime_ns, status.st_mtime_ns, status.st_ctime_ns)
        for offset, time in zip(
            (64, 112, 96) if is_extended else (72, 88, 104), times, strict=True
        ):
            call.write(address + offset, struct.pack("qq", *divmod(time, 10**9)))
        if mode is not None:
            mode_at, owner_at = (28, 20) if is_extended else (ABI.stat_mode, ABI.stat_owner)
            call.write(address + mode_at, struct.pack("H", mode))
            call.write(address + owner_at, struct.pack("II", status.st_uid, status.st_gid))


def current_folder(view: View, call: Call) -> Outcome:
    real = call.handle(CURRENT_FOLDER)
    seen = view.seen_of(real)
    if seen == real and view.locate(real) == real:
        return None
    if not view.exists(seen):
        raise error(errno.ENOENT)
    name = c_string(seen)
    if len(name) > call.arguments[1]:
        raise error(errno.ERANGE)
    call.write(call.arguments[0], name)
    return len(name)
