"""Record what the job was denied, so that a failure which follows is known to be ours."""

from __future__ import annotations

import contextlib
import errno
import math
import os
import time

from ...protocol.plan import RunFolder
from ...protocol.view import EVERYONE, parent_of
from .calls import Process
from .layer import Layer

# Kept back, so that the run can still be reported when the job has filled the disk.
RESERVE_BYTES = 2 << 20
_TRIAL_BYTES = 64 << 10


class Denials:
    def __init__(self, layer: Layer, folder: RunFolder) -> None:
        self._layer, self._folder = layer, folder

    def add(self, process: Process, text: str) -> None:
        self._log(process.pid, text)
        if process.program.is_probed and process.parent:
            self._log(process.parent, text)  # a worker's error is raised again there

    def pass_on(self, process: Process) -> None:
        """A process has failed. If the guard was the cause, its parent's failure has that too."""
        view = self._layer.view
        view.refresh()
        self.look_for_full_disk()
        # A program such as tar goes on after an error, and fails at its end.
        patience = {} if process.program.is_probed else {"within": math.inf}
        text = view.denial_before(process.pid, time.monotonic(), **patience)
        if text and process.parent:
            self._log(process.parent, text)

    def _log(self, pid: int, text: str) -> None:
        with contextlib.suppress(OSError):
            self._layer.log("deny", text, pid, time.monotonic())

    def look_for_full_disk(self) -> None:
        """Writes are not trapped. A trial also finds a quota, which free space does not show."""
        if EVERYONE in self._layer.view.denials:
            return
        try:
            with open(self._folder.reserve, "ab") as reserve:
                os.posix_fallocate(reserve.fileno(), RESERVE_BYTES, _TRIAL_BYTES)
                reserve.truncate(RESERVE_BYTES)
        except OSError as failure:
            if failure.errno in (errno.ENOSPC, errno.EDQUOT):
                self._add_full_disk()

    def _add_full_disk(self) -> None:
        with contextlib.suppress(OSError):
            os.truncate(self._folder.reserve, 0)
        self._log(
            EVERYONE,
            f"the job's files filled the disk of {parent_of(self._folder.root)}, where the guard "
            "keeps them. Set TMPDIR to a folder with more room",
        )
