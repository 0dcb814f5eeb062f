"""List a folder whose entries are partly real and partly in the layer."""

from __future__ import annotations

import errno
import itertools
import os
import stat
import struct
from collections import deque

from ...protocol.view import error
from .calls import Call, Outcome, Rewrite
from .layer import Layer

# A listing that is under way is told by the position that its descriptor was moved to. That holds
# through dup and fork, and ends with a rewind, none of which the guard sees.
_FIRST_MARK, _MARKS = 0x7DD0_0000, 4096


class Listings:
    def __init__(self, layer: Layer) -> None:
        self._layer = layer
        self._left: dict[int, deque[tuple[str, tuple[int, int]]]] = {}
        self._marks = itertools.cycle(range(_FIRST_MARK, _FIRST_MARK + _MARKS))

    def next_entries(self, call: Call) -> Outcome:
        thread, view = call.thread, self._layer.view
        position, thread.position = thread.position, None
        folder = view.seen_of(call.handle(call.integer(0)))
        if self._layer.is_listed_as_it_is(folder) and view.locate(folder) is not None:
            return None
        if position is None:

            def note(result: int) -> None:
                thread.position = result

            return Rewrite({1: 0, 2: os.SEEK_CUR}, "lseek", note, then_repeat=True)
        if position in self._left:
            return self._fill(call, position)
        if position:
            return None  # it was begun before the folder changed
        mark = next(self._marks)
        dots = dict.fromkeys((".", ".."), (1, stat.S_IFDIR))
        entries = {**dots, **self._layer.entries(folder)} if view.exists(folder) else {}
        self._left[mark] = deque(entries.items())
        return Rewrite(
            {1: mark, 2: os.SEEK_SET},
            "lseek",
            lambda result: self._fill(call, mark) if result == mark else result,
        )

    def _fill(self, call: Call, mark: int) -> int:
        left, data = self._left[mark], bytearray()
        while left:
            name, (inode, mode) = left[0]
            record = _record(os.fsencode(name), inode, mode >> 12, mark, call.name == "getdents")
            if len(data) + len(record) > call.integer(2):
                break
            data += record
            left.popleft()
        if left and not data:
            raise error(errno.EINVAL)
        call.write(call.arguments[1], bytes(data))
        return len(data)


def _record(name: bytes, inode: int, kind: int, position: int, is_old_form: bool) -> bytes:
    size = (20 + len(name) + 7) // 8 * 8
    head = struct.pack("QqH", inode, position, size)
    if is_old_form:
        return (head + name).ljust(size - 1, b"\0") + bytes([kind])
    return (head + bytes([kind]) + name).ljust(size, b"\0")
