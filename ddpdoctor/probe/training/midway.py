"""Have the runner keep the job's files as a pre-emption would leave them."""

from __future__ import annotations

import os
import time
from collections import defaultdict
from collections.abc import Callable

from ...evidence.resuming import SavedMidway
from ..core import events, frames
from ..core.process import process
from ..core.progress import progress
from ..core.registry import Event
from .counters import counters

# The job has saved, and what it does next is to be recorded.
SAVED: Event[Callable[[], None]] = Event()
# Copying the files takes time, so it is done this often for each line that saves.
_TIMES = 3
_STEPS_COMPARED = 2
_POLL_SECONDS = 0.01
_HAS_SAVED = "has-saved"

# By the line that saves: the counts of steps at which it did.
_moments: dict[str, set[int]] = defaultdict(set)
_unkept: list[int] = []


def has_any_rank_saved() -> bool:
    return os.path.exists(process.folder.note(_HAS_SAVED))


def _note_save(path: str) -> None:
    moments = _moments[str(frames.caller())]
    if not (counters.steps and counters.is_job()) or len(moments) >= _TIMES:
        return
    if not moments:
        process.claim(_HAS_SAVED)
        progress.want_steps(counters.steps + _STEPS_COMPARED)
    moments.add(counters.steps)
    _unkept[:] = [counters.steps]
    SAVED.emit()


def _keep_files(optimizer: object) -> None:
    """Only after a step is it sure that the save is complete, on all ranks, and is not the last."""
    if _unkept:
        steps = _unkept.pop()
        process.emit(SavedMidway(steps))
        while not os.path.exists(process.folder.kept_flag(process.stage, steps)):
            time.sleep(_POLL_SECONDS)


def install() -> None:
    plan = process.plan
    if plan.command == "rehearse" and not (plan.side_run or plan.makes_up_peers):
        events.checkpoint_written.add(_note_save)
        events.after_step.add(_keep_files)
