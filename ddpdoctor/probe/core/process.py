"""This process's part in the run: the plan, its rank and role, and the way to record evidence."""

from __future__ import annotations

import contextlib
import os
import posix
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Literal

from ...evidence.base import Record, decode
from ...evidence.job import Participant
from ...evidence.loaders import Trial
from ...protocol.clock import shared_seconds
from ...protocol.heartbeat import Heartbeat
from ...protocol.plan import Plan, RunFolder
from ...protocol.seat import SEAT_VARIABLE, Seat
from ...protocol.view import mode_of
from . import events

Role = Literal["job", "worker"]
_WIND_DOWN_SECONDS = 1.0


class Reimported(BaseException):
    """The script did its work again while a new worker was importing it."""


class Process:
    """Until `join_run` it belongs to no run and drops its records, so anything can be imported."""

    def __init__(self) -> None:
        self.plan = Plan("check", sys.executable)
        self.folder = RunFolder("")
        self._write: Callable[[Record], None] = lambda record: None
        self.role: Role = "job"
        self.rank, self.world_size = 0, 1
        self.seat = Seat()
        # How many training programs of a shell script had ended when this one began.
        self.stage = 0
        # The trial or scan that this process, or the one that it is a worker of, is running.
        self.trial: Trial | None = None
        self.scanning = ""
        self._trial_thread = 0
        # Process ids, since a forked child inherits the attributes and not what they stand for.
        self._joined_in = self._participant = 0
        self._heartbeats: dict[int, Heartbeat] = {}
        self._seconds = memoryview(bytes(8)).cast("d")

    def join_run(self, plan: Plan, folder: RunFolder, write: Callable[[Record], None]) -> None:
        self.plan, self.folder, self._write = plan, folder, write
        self._seconds = shared_seconds(folder.clock)
        if SEAT_VARIABLE in os.environ:
            self.seat = decode(os.environ[SEAT_VARIABLE].encode())
        named = os.environ.get("RANK", "")
        self.rank = int(named) if named.isdigit() else self.seat.rank
        self.stage = self.seat.stage
        while self.seat.started == 1 and os.path.exists(folder.ended_flag(self.stage)):
            self.stage += 1

    @property
    def real_world_size(self) -> int:
        return max(self.plan.world_size or self.seat.real_size, self.world_size)

    @property
    def ranks_here(self) -> int:
        return self.seat.started if self.plan.makes_up_peers else self.world_size

    @property
    def ranks_sharing(self) -> int:
        """This machine, also before they have joined each other."""
        return max(self.seat.started, self.ranks_here)

    def end_stage(self) -> None:
        if self.plan.has_stages:
            self.claim(os.path.basename(self.folder.ended_flag(self.stage)))

    def emit(self, record: Record) -> None:
        record.pid, record.rank = os.getpid(), self.rank
        record.attempt, record.time = self.plan.attempt, time.monotonic()
        record.script_stage = self.stage
        self._write(record)

    def now(self) -> float:
        """The job's own time. Use it for every budget: it stands still while the job must wait."""
        return self._seconds[0]

    def is_out_of_time(self) -> bool:
        """With a moment left to report in."""
        return time.monotonic() > (self.plan.deadline or float("inf")) - _WIND_DOWN_SECONDS

    def claim(self, name: str) -> bool:
        """True in the first process of the job that asks."""
        if mode_of(self.folder.note(name)):  # this costs no trap
            return False
        try:
            # Not os.open, which would count as a file that the job reads.
            os.close(posix.open(self.folder.note(name), os.O_CREAT | os.O_EXCL))
        except FileExistsError:
            return False
        return True

    def heartbeat(self) -> Heartbeat:
        pid = os.getpid()
        if pid not in self._heartbeats:
            self._heartbeats[pid] = Heartbeat(self.folder.heartbeat(pid))
        return self._heartbeats[pid]

    def take_part(self) -> None:
        """Ask the runner to wait for this process."""
        self._participant = os.getpid()
        self.emit(Participant(self.ranks_here))

    def takes_part(self) -> bool:
        return self._participant == os.getpid()

    def become_worker(self) -> None:
        self.role = "worker"
        events.became_worker.emit()

    def become_shape_only(self, why: str) -> None:
        self.plan.shape_only, self.plan.too_large = True, why

    def become_rank(self, rank: int) -> None:
        self.rank = rank
        self.take_part()

    def join_group(self, rank: int, world_size: int) -> None:
        self.rank, self.world_size, self._joined_in = rank, world_size, os.getpid()

    def has_group(self) -> bool:
        """Whether this process, or one that it was forked from, has joined a process group."""
        return bool(self._joined_in)

    def is_rank(self) -> bool:
        return self._joined_in == os.getpid()

    def for_child(self) -> tuple[Trial | None, int, int, int]:
        """What a spawned child needs for `inherit`. A forked one has it all anyway."""
        return self.trial, self.rank, self.world_size, self.stage

    def inherit(self, trial: Trial | None, rank: int, world_size: int, stage: int) -> None:
        self.trial, self.rank, self.world_size, self.stage = trial, rank, world_size, stage
        self.role = "job" if trial is None else "worker"

    @contextlib.contextmanager
    def in_trial(self, trial: Trial) -> Iterator[None]:
        self.trial, self._trial_thread = trial, threading.get_ident()
        try:
            yield
        finally:
            self.trial = None

    @contextlib.contextmanager
    def in_scan(self, loader: str) -> Iterator[None]:
        before, self.scanning = self.scanning, loader
        try:
            yield
        finally:
            self.scanning = before

    @property
    def is_worker(self) -> bool:
        return self.role == "worker"

    def is_loading(self) -> bool:
        """In any loader's worker, or during a trial."""
        return self.is_worker or self.trial is not None

    def is_loading_in_this_thread(self) -> bool:
        is_trials = self.trial is not None and self._trial_thread == threading.get_ident()
        return self.is_worker or is_trials

    def is_examining(self) -> bool:
        """Whether what happens now is loading or scanning, and not the script's own progress."""
        return self.is_loading() or bool(self.scanning)

    def is_in_background(self) -> bool:
        """In a thread that Python started. Autograd's native ones work for the main thread."""
        thread = threading.current_thread()
        return thread is not threading.main_thread() and type(thread).__name__ != "_DummyThread"

    def is_a_child(self) -> bool:
        module = sys.modules.get("multiprocessing.process")
        return bool(module and module.parent_process())

    def is_reimporting(self) -> bool:
        """Whether this is a spawned child that is still importing the script."""
        module = sys.modules.get("multiprocessing.process")
        return bool(module and getattr(module.current_process(), "_inheriting", False))

    def refuse_in_reimport(self, action: str) -> None:
        if self.trial is not None and self.is_reimporting():
            raise Reimported(action)


process = Process()
