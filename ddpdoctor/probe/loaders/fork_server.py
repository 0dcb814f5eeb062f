"""Pay for the framework's import once: the fork server does it for all the workers that it makes.

Like a spawned worker, each of them imports the script afresh and gets the dataset as a pickle.
"""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from dataclasses import replace
from typing import Any

from ...evidence.loaders import Trial, TrialEnded
from ..core.registry import Registry
from . import trial
from .tracked_loader import TrackedLoader

# Slow libraries that it imports too, if the job has imported them.
PRELOADED: Registry[str] = Registry()


class _Seen:
    # What the server was started with; None if the job has set up its own.
    environment: dict[str, str] | None = None
    has_spawned = False


_seen = _Seen()


@functools.cache
def warm(framework: str) -> None:
    """Have it import the framework while other trials run.

    The script is left to the workers: a server that fails to import it cannot say why.
    """
    from multiprocessing import forkserver

    with contextlib.suppress(Exception), trial.default_start_method_kept():
        server: Any = forkserver._forkserver
        if server._preload_modules == ["__main__"] and server._forkserver_pid is None:
            forkserver.set_forkserver_preload([framework, *filter(sys.modules.get, PRELOADED)])
            _seen.environment = dict(os.environ)
        forkserver.ensure_running()


def in_order(cells: list[Trial]) -> list[Trial]:
    """Those that it may serve come last, when their twins have shown whether it can."""
    spawning = [cell for cell in cells if cell.method == "spawn"]
    last = [cell for cell in spawning[not _seen.has_spawned :] if not cell.as_configured]
    return sorted(cells, key=last.__contains__)


def can_serve(tracked: TrackedLoader, cell: Trial) -> bool:
    """Whether its workers can take the place of spawned ones in this cell.

    They share a hash seed and the server's environment, and take a limited number of descriptors.
    So a worker must really have been spawned, and the cell must have passed under forkserver. A
    stream may be split among its workers by a hash.
    """
    if cell.method != "spawn" or cell.as_configured or tracked.index_batches is None:
        return False
    has_twin_passed = tracked.outcomes.get(replace(cell, method="forkserver").id) == "ok"
    return has_twin_passed and _seen.has_spawned and _seen.environment == dict(os.environ)


def note(result: TrialEnded) -> None:
    _seen.has_spawned |= result.trial.method == "spawn" and result.outcome == "ok"
