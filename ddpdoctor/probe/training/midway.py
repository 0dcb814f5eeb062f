"""Have the runner keep the job's files as a pre-emption would leave them."""

from __future__ import annotations

import os
import time
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

from ...evidence.resuming import STEPS_COMPARED, SavedMidway
from ..core import events, frames
from ..core.process import process
from ..core.progress import progress
from ..core.registry import Event
from . import owed_steps
from .counters import counters

# The job has saved, and what it does next is to be recorded.
SAVED: Event[Callable[[], None]] = Event()
# Copying the files takes time, so it is done this often for each line that saves.
_TIMES = 3
_POLL_SECONDS = 0.01
_HAS_SAVED = "has-saved"


class _Save(NamedTuple):
    steps: int
    training_skips: int
    # The files have not been kept since this line first saved.
    is_of_new_line: bool


# By the line that saves: the counts of steps at which it did.
_moments: dict[str, set[int]] = defaultdict(set)
_unkept: list[_Save] = []


def has_any_rank_saved() -> bool:
    return os.path.exists(process.folder.note(_HAS_SAVED))


def _note_save(path: str) -> None:
    moments = _moments[str(frames.caller())]
    if not (counters.steps and counters.is_job()) or len(moments) >= _TIMES:
        return
    if not moments:
        process.claim(_HAS_SAVED)
        owed_steps.ask_for(STEPS_COMPARED)
    moments.add(counters.steps)
    is_new = len(moments) == 1 or any(save.is_of_new_line for save in _unkept)
    _unkept[:] = [_Save(counters.steps, progress.training_skips, is_new)]
    SAVED.emit()


def _keep_files(optimizer: object) -> None:
    """Only after a step is it sure that the save is complete, on all ranks, and is not the last."""
    if not _unkept:
        return
    save = _unkept.pop()
    # With a cut or a jump in between, this step is not the one that follows the save.
    if save.is_of_new_line or save.training_skips == progress.training_skips:
        process.emit(SavedMidway(save.steps))
        while not os.path.exists(process.folder.kept_flag(process.stage, save.steps)):
            time.sleep(_POLL_SECONDS)


def install() -> None:
    plan = process.plan
    if plan.command == "rehearse" and not (plan.side_run or plan.makes_up_peers):
        events.checkpoint_written.add(_note_save)
        events.after_step.add(_keep_files)
