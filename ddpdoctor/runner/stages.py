"""Let a shell script go on to its next program, when ddpdoctor has stopped one."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Iterable
from pathlib import Path

import psutil

from ..evidence.base import Record
from ..evidence.job import Finished, Participant, ScriptStarted
from ..protocol.plan import RunFolder
from .job import Job

MOST_STAGES = 12
_LEAVING_SECONDS = 5.0
# A command in the background may not have become Python yet when its shell ends.
_STARTING_SECONDS = 2.0


def is_alive(pid: int) -> bool:
    try:
        return bool(psutil.Process(pid).status() != psutil.STATUS_ZOMBIE)
    except psutil.Error:
        return False


class Stages:
    def __init__(self, job: Job, folder: RunFolder) -> None:
        self._job, self._folder = job, folder
        self.current = 0
        self._running: dict[int, Record] = {}
        self._shell_ended_at: float | None = None

    def note(self, record: Record) -> bool:
        """Whether a new stage begins with it."""
        if isinstance(record, (ScriptStarted, Participant)):
            self._running[record.pid] = record
        elif isinstance(record, Finished) and record.reason == "end":
            self._running.pop(record.pid, None)
        is_new = record.script_stage > self.current
        self.current = max(self.current, record.script_stage)
        return is_new

    def goes_on_in_background(self, now: float) -> bool:
        """After the shell has ended. A monitor that ran beside the training does not count."""
        self._shell_ended_at = now if self._shell_ended_at is None else self._shell_ended_at
        if now - self._shell_ended_at < _STARTING_SECONDS:
            return any(is_alive(process.pid) for process in self._job.processes())
        return any(
            isinstance(record, Participant) or not self._has_ended(record.script_stage)
            for pid, record in self._running.items()
            if is_alive(pid)
        )

    def _has_ended(self, stage: int) -> bool:
        return os.path.exists(self._folder.ended_flag(stage))

    def release(self, stopped: Iterable[int]) -> bool:
        """Have them exit as if they had trained to their end. Whether they all did."""
        stopped, below = list(stopped), []
        for pid in stopped:
            with contextlib.suppress(psutil.Error):
                below += psutil.Process(pid).children(recursive=True)
        Path(self._folder.leave_flag(self.current)).touch()
        limit = time.monotonic() + _LEAVING_SECONDS
        while any(map(is_alive, stopped)) and time.monotonic() < limit:
            time.sleep(0.02)
        for process in below:  # their loaders' workers would keep a pipe to `tee` open
            with contextlib.suppress(psutil.Error):
                process.kill()
        return not any(map(is_alive, stopped))
