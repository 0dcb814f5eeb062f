"""How much of a model this machine runs with real values."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable

from ...evidence.full_size import TooLarge
from ..core.process import process
from ..core.progress import progress
from ..core.registry import Event

# This process has become shape-only while it runs.
TURNED: Event[Callable[[], None]] = Event()
# Of one thread's time in heavy kernels, for one forward and backward pass.
SLOW_SECONDS = 2.0
# One core initialises and steps this much in a second or two.
_WEIGHTS_PER_CPU = 256 << 20


def most_weights() -> int:
    """Gradients, Adam's moments and their temporaries take five times as much again."""
    plan = process.plan
    return min(plan.free_memory // 8, plan.cpus * _WEIGHTS_PER_CPU) // process.ranks_sharing


def most_working_memory() -> int:
    return 2 * most_weights()


def most_to_load() -> int:
    """More than for weights, as the file may hold a dataset."""
    return process.plan.free_memory // 2 // process.ranks_sharing


def give_up(why: str) -> None:
    """A lone process goes on shape-only. Real ranks must turn together, so they are restarted."""
    if process.is_examining():
        return
    is_alone = process.ranks_sharing == 1 and not process.has_group() and not process.is_a_child()
    is_alone &= not process.plan.side_run and "LOCAL_RANK" not in dict(os.environ)
    is_alone |= process.plan.side_run == "real-size"  # its peers are made up
    if progress.is_past_finish and not is_alone:
        return  # a restart would not make up for the scan's trials that it ends
    process.emit(TooLarge(why, goes_on=is_alone))
    if not is_alone:
        threading.Event().wait()
    process.become_shape_only(why)
    # For the ranks that it may yet start.
    with contextlib.suppress(FileExistsError):
        os.symlink(why, process.folder.too_large)
    TURNED.emit()


def follow_others() -> None:
    """If the process that started this one has turned, or a rank that sends it values."""
    if not process.plan.shape_only and os.path.islink(process.folder.too_large):
        process.become_shape_only(os.readlink(process.folder.too_large))
        TURNED.emit()
