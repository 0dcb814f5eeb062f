"""The guard's journal: what the job has changed and was denied. Any process may follow it."""

from __future__ import annotations

import os
import posix
from typing import Literal

Action = Literal[
    "own",  # PATH: the layer's copy is now the file, or a new folder
    "touch",  # FOLDER: its times are now those of its twin in the layer
    "mode",  # FOLDER, MODE: and these are its permissions
    "folder",  # PATH, TIME: the job made it then
    "hide",  # PATH: it was deleted
    "restore",  # PATH: the real one shows again
    "move",  # TARGET, SOURCE
    "link",  # TARGET, SOURCE: a second name for a real file
    "alias",  # PATH, REAL: a socket that lies elsewhere
    "add",  # PATH: it was really made, in a download cache or /dev/shm
    "forget",  # PATH: it was really removed or renamed
    "write",  # FOLDER: one that the user has allowed was really written
    "unwritable",  # PATH: the job has changed it, which really it may not
    "read-only",  # PATH: it was too large to copy, and was opened for reading only
    "deny",  # TEXT, PID, TIME; the id is 0 where it concerns every process
]
_END = b"\0\0"


def entry(*fields: object) -> bytes:
    """No field may be empty. Paths stay bytes, since processes may differ in their encodings."""
    return b"\0".join(os.fsencode(str(field)) for field in fields) + _END


class Journal:
    def __init__(self, path: str) -> None:
        self.descriptor = posix.open(path, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o600)
        self._offset = 0

    def has_news(self) -> bool:
        return posix.lseek(self.descriptor, 0, os.SEEK_END) > self._offset

    def read_new(self) -> list[list[str]]:
        size = posix.lseek(self.descriptor, 0, os.SEEK_END)
        *whole, _ = posix.pread(self.descriptor, size - self._offset, self._offset).split(_END)
        self._offset += sum(len(line) + len(_END) for line in whole)
        return [os.fsdecode(line).split("\0") for line in whole]

    def append(self, action: Action, *fields: object) -> None:
        posix.write(self.descriptor, entry(action, *fields))

    def close(self) -> None:
        posix.close(self.descriptor)
