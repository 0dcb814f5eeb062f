"""Keep a crash in Python's shutdown, after all the training, from passing for a failed job.

A native thread that asks for the GIL then aborts the process. Gloo's threads do so by chance, even
after `destroy_process_group`; so does a prefetching thread that a shortened loop left at work.
The shutdown closes the job's files, so it is skipped only where nobody will read those.
"""

from __future__ import annotations

import atexit
import os
from collections.abc import Callable
from typing import Any

from ...evidence.job import FATAL_SIGNALS, DiedInShutdown, FinishReason
from ..core import events, patching
from ..core.patching import wrap
from ..core.process import process
from ..core.progress import progress
from . import stopping

# The id of this process, once it has trained and its script has ended without an error.
_ended_well: set[int] = set()


def _on_finishing(reason: FinishReason) -> None:
    if reason == "end" and (process.takes_part() or progress.has_stepped):
        _ended_well.add(os.getpid())


def _mark() -> None:
    if os.getpid() not in _ended_well:
        return
    os.close(os.open(process.folder.shutdown_flag(os.getpid()), os.O_CREAT, 0o600))
    if _is_shutdown_idle():
        stopping.flush_output()
        os._exit(0)


def _is_shutdown_idle() -> bool:
    """Tearing a framework down takes seconds, and says nothing about the data or a resume."""
    plan = process.plan
    is_unread = (plan.command != "rehearse" or plan.side_run == "resume") and not plan.writable
    return is_unread and os.path.exists(process.folder.top_flag(os.getpid()))


def _wait(real: Callable[..., tuple[int, int]], /, *args: Any) -> tuple[int, int]:
    """A launcher that saw the signal would end the other ranks, and skip what follows them."""
    pid, status = real(*args)
    number = status and os.WIFSIGNALED(status) and os.WTERMSIG(status)
    if number and number in FATAL_SIGNALS and os.path.exists(process.folder.shutdown_flag(pid)):
        process.emit(DiedInShutdown(number))
        return pid, 0
    return pid, status


def install() -> None:
    atexit.register(_mark)  # the first to be registered runs last
    events.finishing.add(_on_finishing)
    patching.install(wrap("os", "wait", _wait), wrap("os", "waitpid", _wait))
