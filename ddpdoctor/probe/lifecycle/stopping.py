"""End this process's part in the script: have what is left examined, and record why it ended."""

from __future__ import annotations

import contextlib
import itertools
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any, NoReturn

from ...evidence.base import Frame
from ...evidence.job import Finished, FinishReason
from ...protocol.plan import NUDGE_SIGNAL
from ..core import events, frames
from ..core.process import process
from ..core.progress import progress
from ..core.registry import Event
from . import crashes

# Each gets a stack, and says whether gradients are on if that is inside a model's forward pass.
IN_FORWARD_PASS: Event[Callable[[list[Frame]], bool | None]] = Event()
# The script was let go on after its finish, and has raised this or has been stopped again.
STOPPED_AGAIN: Event[Callable[[BaseException | None], None]] = Event()
# By whether there is a hurry. With gradients off, training and its loader may be yet to come.
_NUDGES_IN_FORWARD = {True: 2, False: 20}
_POLL_SECONDS = 0.05
_nudges_in_forward = itertools.count(1)


def run(body: Callable[[], Any], is_main: bool) -> None:
    """Run a script or a process's target to its end."""
    try:
        body()
    except BaseException as error:
        if progress.is_past_finish and not process.is_worker:
            STOPPED_AGAIN.emit(error)
            _wait_for_end()
        crash = None if process.is_worker else crashes.describe(error)
        if crash is None:
            _finish("end")
            raise
        crash.main = is_main or process.takes_part()
        process.emit(crash)
        if not crash.main:
            raise
        with contextlib.suppress(Exception):
            traceback.print_exception(type(error), error, error.__traceback__)
        # Exiting would make the other ranks fail in turn, and bury the cause.
        stop("crash")
    if progress.is_past_finish and progress.has_finished():
        stop("end")  # it went on only to be dealt batches, so its shutdown would say nothing
    _finish("end")


def stop(reason: FinishReason, innermost: FrameType | None = None) -> NoReturn:
    """Examine what is left, then wait for the runner to end the job or this stage of it."""
    process.end_stage()
    _finish(reason, innermost)
    if progress.is_past_finish:
        STOPPED_AGAIN.emit(None)
    _wait_for_end()


def stop_at_step() -> None:
    """Returns if a rank has batches to try on the model, for which all must go on."""
    if process.plan.command != "scan-dataset":
        stop("step")
    process.end_stage()
    _finish("step")
    while not os.path.exists(process.folder.go_on_flag(process.stage)):
        if is_to_leave():
            os._exit(0)
        time.sleep(_POLL_SECONDS)
    progress.note_going_on()


def let_all_go_on() -> None:
    process.claim(os.path.basename(process.folder.go_on_flag(process.stage)))


def is_to_leave() -> bool:
    return process.plan.has_stages and os.path.exists(process.folder.leave_flag(process.stage))


def _wait_for_end() -> NoReturn:
    while not is_to_leave():
        time.sleep(_POLL_SECONDS if process.plan.has_stages else 3600)
    os._exit(0)


def _finish(reason: FinishReason, innermost: FrameType | None = None) -> None:
    if process.is_worker or progress.has_finished():
        return
    progress.note_finish()
    if process.is_rank() or (process.takes_part() and not process.is_a_child()):
        process.end_stage()
    place = frames.caller(innermost)
    events.finishing.emit(reason)
    flush_output()
    spent = sorted(progress.spent_loaders)
    process.emit(Finished(reason, place, progress.last_loader, process.is_rank(), spent))


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()


def _on_nudge(number: int, frame: FrameType | None) -> None:
    """The runner sends this signal once a second while the job is quiet."""
    if process.is_examining() or progress.has_finished():
        return
    if os.path.exists(process.folder.finish_flag(process.stage)):
        stop("asked", frame)
    if not process.plan.trains and progress.replayed:
        has_gradients = IN_FORWARD_PASS.ask(frames.stack(frame))
        # A scan learns its limits from the whole of that pass.
        is_hurried = bool(has_gradients) and process.plan.command != "scan-dataset"
        if has_gradients is not None and next(_nudges_in_forward) >= _NUDGES_IN_FORWARD[is_hurried]:
            stop("slow-forward", frame)


def install() -> None:
    signal.signal(NUDGE_SIGNAL, _on_nudge)
