"""The files that a job has written, kept for further runs to start from."""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import stat
from dataclasses import dataclass
from pathlib import Path

from ..evidence.base import Record
from ..evidence.rehearsal import FileUse
from ..protocol.journal import Journal, entry
from ..protocol.leftovers import remove_folder
from ..protocol.plan import RunFolder

# Larger files that are no checkpoints are shared. They are data, which a job writes once.
_SMALL_BYTES = 1 << 20
_SPARE_BYTES = 256 << 20
_BLOCK_BYTES = 512


@dataclass(frozen=True)
class KeptFiles:
    folder: RunFolder
    # The writes of the checkpoints that are still among them.
    saves: list[FileUse]
    # None for those that a finished run has left.
    kept_at: float | None = None

    @classmethod
    def left_in(cls, folder: RunFolder, records: list[Record]) -> KeptFiles:
        uses = (record for record in records if isinstance(record, FileUse))
        saves = (use for use in uses if use.is_save)
        return cls(folder, [use for use in saves if os.path.isfile(folder.layer + use.path)])

    def size_of(self, path: str) -> int:
        return os.path.getsize(self.folder.layer + path)

    def copy_to(self, other: RunFolder) -> None:
        """Without room for copies, all files are shared."""
        with contextlib.closing(Journal(self.folder.journal)) as journal:
            entries = [entry(*fields) for fields in journal.read_new() if fields[0] != "deny"]
        checkpoints, has_room = self._in_layer(), self._has_room()

        def copy(source: str, target: str) -> None:
            with contextlib.suppress(FileNotFoundError):  # another rank is still running
                status = os.stat(source)
                may_change = source in checkpoints or status.st_size <= _SMALL_BYTES
                is_plain = stat.S_ISREG(status.st_mode) and os.access(source, os.R_OK)
                (_copy if may_change and is_plain and has_room else os.link)(source, target)

        remove_folder(other.layer)
        shutil.copytree(self.folder.layer, other.layer, symlinks=True, copy_function=copy)
        Path(other.journal).write_bytes(b"".join(entries))

    def as_of(self, time: float) -> KeptFiles | None:
        """A copy, while the job goes on to change them. None if there can be none."""
        midway = self.folder.midway
        remove_folder(midway.root)
        with contextlib.suppress(OSError):
            if self._has_room():
                os.mkdir(midway.root)
                self.copy_to(midway)
                return KeptFiles(midway, self.saves, time)
        remove_folder(midway.root)
        return None

    def _in_layer(self) -> set[str]:
        return {self.folder.layer + use.path for use in self.saves}

    def _has_room(self) -> bool:
        """For the copy, and as much again for what the job saves next."""
        blocks = sum(os.stat(path).st_blocks for path in self._in_layer() if os.path.exists(path))
        return shutil.disk_usage(self.folder.root).free > 2 * blocks * _BLOCK_BYTES + _SPARE_BYTES


def _copy(source: str, target: str) -> None:
    """With its holes: a shape-only run's checkpoint has its real size, and takes no room."""
    with open(source, "rb") as old, open(target, "wb") as new:
        end, size = 0, os.fstat(old.fileno()).st_size
        try:
            while True:
                start = os.lseek(old.fileno(), end, os.SEEK_DATA)
                end = os.lseek(old.fileno(), start, os.SEEK_HOLE)
                os.lseek(new.fileno(), start, os.SEEK_SET)
                end = start + os.sendfile(new.fileno(), old.fileno(), start, end - start)
        except OSError as error:
            if error.errno != errno.ENXIO:  # no data is left
                raise
        new.truncate(size)
    shutil.copystat(source, target)
