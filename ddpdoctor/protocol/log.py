"""The evidence file: many processes append, and anyone may follow it."""

from __future__ import annotations

import os
from os import open as _open

from ..evidence.base import Record, decode, encode


class Writer:
    """Keeps its descriptor, so that a process that has run out of them can still report."""

    def __init__(self, path: str) -> None:
        self._descriptor = _open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)

    def write(self, record: Record) -> None:
        # One write to an appending descriptor does not interleave with another's.
        os.write(self._descriptor, encode(record))

    def close(self) -> None:
        os.close(self._descriptor)


class Reader:
    def __init__(self, path: str, from_end: bool = False) -> None:
        self._descriptor = _open(path, os.O_RDONLY | os.O_CREAT, 0o600)
        self._offset = os.fstat(self._descriptor).st_size if from_end else 0

    def read_new(self) -> list[Record]:
        size = os.fstat(self._descriptor).st_size
        data = os.pread(self._descriptor, size - self._offset, self._offset)
        whole = data[: data.rfind(b"\n") + 1]
        self._offset += len(whole)
        records = []
        for line in whole.splitlines():
            try:
                records.append(decode(line))
            except ValueError:
                continue  # torn by a kill in the middle of a write
        return records

    def close(self) -> None:
        os.close(self._descriptor)
