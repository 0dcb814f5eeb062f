"""What this process knows of the run that it is part of."""

from __future__ import annotations

import functools
import os
import sys
import threading
import time

from ..evidence.base import Record, decode
from ..evidence.job import Participant
from ..evidence.loaders import Trial
from ..evidence.log import Writer
from ..evidence.plan import FOLDER_VARIABLE, Plan, RunFolder
from ..evidence.pulse import Pulse

folder = RunFolder(os.environ[FOLDER_VARIABLE])
with open(folder.plan, "rb") as _file:
    plan: Plan = decode(_file.read())
_writer = Writer(folder.evidence)

rank = int(os.environ["RANK"]) if os.environ.get("RANK", "").isdigit() else 0
world_size = 1
# The process that joined a process group; a child that it forks is no rank.
joined_in = 0
real_world_size = plan.world_size or int(os.environ.get("DDPDOCTOR_WORLD_SIZE") or 1)
launched_ranks = int(os.environ.get("LOCAL_WORLD_SIZE") or 1)
# The trial or scan that this process, or the one that it is a worker of, is running.
trial: Trial | None = None
trial_thread = 0
scanning = ""
is_worker = False
# The job's loops have been fed stored batches; and one of them got fewer than its loader has.
replayed = False
cut_short = False
has_stepped = False
_participant_pid = 0


def emit(record: Record) -> None:
    record.pid, record.rank = os.getpid(), rank
    record.attempt, record.time = plan.attempt, time.monotonic()
    _writer.write(record)


def take_part() -> None:
    """Ask the runner to wait for this process."""
    global _participant_pid
    _participant_pid = os.getpid()
    emit(Participant(world_size))


def takes_part() -> bool:
    return _participant_pid == os.getpid()


def is_loading() -> bool:
    return is_worker or trial is not None


def is_loading_in_this_thread() -> bool:
    return is_worker or (trial is not None and trial_thread == threading.get_ident())


def is_in_background() -> bool:
    """In a thread that Python started. Autograd's native ones work for the main thread."""
    thread = threading.current_thread()
    return thread is not threading.main_thread() and type(thread).__name__ != "_DummyThread"


class Reimported(BaseException):
    """The script did its work again while a new worker was importing it."""


def is_reimporting() -> bool:
    process = sys.modules.get("multiprocessing.process")
    return bool(process and getattr(process.current_process(), "_inheriting", False))


def refuse_in_reimport(action: str) -> None:
    if trial is not None and is_reimporting():
        raise Reimported(action)


def claim(name: str) -> bool:
    """True in the first process of the job that asks."""
    try:
        os.close(os.open(folder.note(name), os.O_CREAT | os.O_EXCL))
    except FileExistsError:
        return False
    return True


def pulse() -> Pulse:
    return _pulse_of(os.getpid())


@functools.cache
def _pulse_of(pid: int) -> Pulse:
    return Pulse(folder.pulse(pid))
