"""Keep a crash in Python's shutdown, after all the training, from passing for a failed job.

A native thread that asks for the GIL then aborts the process. Gloo's threads do so by chance, even
after `destroy_process_group`; so does a prefetching thread that a shortened loop left at work.
The shutdown still runs, as it closes the job's files.
"""

from __future__ import annotations

import atexit
import os
from collections.abc import Callable
from typing import Any

from ..evidence.job import FATAL_SIGNALS, DiedInShutdown
from . import state
from .hooks import wrap

_ended_well_in = 0


def note_good_end() -> None:
    global _ended_well_in
    if state.takes_part() or state.has_stepped:
        _ended_well_in = os.getpid()


def _mark() -> None:
    if _ended_well_in == os.getpid():
        os.close(os.open(state.folder.shutdown_flag(_ended_well_in), os.O_CREAT, 0o600))


def _wait(real: Callable[..., tuple[int, int]], /, *args: Any) -> tuple[int, int]:
    """A launcher that saw the signal would end the other ranks, and skip what follows them."""
    pid, status = real(*args)
    number = status and os.WIFSIGNALED(status) and os.WTERMSIG(status)
    if number and number in FATAL_SIGNALS and os.path.exists(state.folder.shutdown_flag(pid)):
        state.emit(DiedInShutdown(number))
        return pid, 0
    return pid, status


def install() -> None:
    atexit.register(_mark)  # the first to be registered runs last
    wrap(os, "wait", _wait)
    wrap(os, "waitpid", _wait)
