"""Run a cell of the matrix in the cheapest way that is true, and doubt what we may have caused."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from ...evidence.loaders import Trial, TrialEnded
from ..core.process import process
from ..core.progress import progress
from . import pickling, trial
from .datasets import leaf_datasets
from .tracked_loader import TrackedLoader

_NO_SERVER = ("start: EOFError", "start: Connection", "start: BrokenPipeError")
# Datasets that have loaded samples in this process, and so may have opened their handles.
_used_here: dict[int, Any] = {}
# How the cells ended whose workers were really spawned.
_spawned: set[str] = set()


def needs_fork_server(cell: Trial) -> bool:
    return cell.method == "forkserver" and not cell.as_configured


def in_order(cells: list[Trial]) -> list[Trial]:
    """Spawn cells that the fork server may serve come last, once their twins show if it can."""
    spawning = [cell for cell in cells if cell.method == "spawn"]
    last = [cell for cell in spawning[not _spawned :] if not cell.as_configured]
    return sorted(cells, key=last.__contains__)


def run(tracked: TrackedLoader, cell: Trial) -> None:
    assert tracked.facts is not None
    leaves = leaf_datasets(tracked.loader.dataset)
    was_used_here = all(id(leaf) in _used_here for leaf in leaves)
    if not cell.workers:
        _used_here.update((id(leaf), leaf) for leaf in leaves)
    is_served = needs_fork_server(cell) or _can_stand_for_spawn(tracked, cell)
    if is_served and cell.method == "spawn" and _shares_its_twins_run(tracked, cell):
        return
    result = trial.run(tracked, cell, is_served)
    if result.culprits and result.stage == "start" and not cell.as_configured:
        _doubt_culprits(tracked, result, was_used_here and not tracked.facts.workers)
    elif is_served and result.stage == "start" and _ending(result).startswith(_NO_SERVER):
        _skip(tracked, result, "ddpdoctor's fork server died as it imported the script's libraries")
    elif result.failure and _has_put_its_data_away(tracked, result):
        _skip(tracked, result, "the script had put its data away by then; `check` comes earlier")
    if cell.method == "spawn" and not is_served:
        _spawned.update([_ending(result)] * (result.stage != "start"))
    if cell.method in ("spawn", "forkserver"):
        _doubt_fork_server(tracked, cell)


def run_follow_up(tracked: TrackedLoader, extra: Trial) -> None:
    assert tracked.facts is not None
    is_served = extra.method == "forkserver" != tracked.facts.method or (
        extra.method == "spawn" and can_stand_for_own_spawning(tracked)
    )
    trial.run(tracked, extra, is_served)


def _ending(result: TrialEnded) -> str:
    return f"{result.stage}: {result.failure.headline}" if result.failure else result.outcome


def _can_stand_for_spawn(tracked: TrackedLoader, cell: Trial) -> bool:
    """Served workers share a hash seed, by which a stream may be split, and take few descriptors.

    So the same cell under forkserver must have ended as one did that was really spawned.
    """
    if cell.method != "spawn" or cell.as_configured or tracked.index_batches is None:
        return False
    twin = tracked.results.get(replace(cell, method="forkserver").id)
    return twin is not None and _ending(twin) in _spawned


def _shares_its_twins_run(tracked: TrackedLoader, cell: Trial) -> bool:
    """From our server, the two cells get the same workers. One quiet run then answers for both.

    It takes two runs to tell a lost global from one that is new in each process.
    """
    twin = tracked.results[replace(cell, method="forkserver").id]
    fresh = [r for r in tracked.results.values() if r.trial.method in ("spawn", "forkserver")]
    is_quiet = (
        twin.by_fork_server and twin.outcome == "ok" and twin.trial.id not in tracked.eventful
    )
    if not is_quiet or sum(result.trial.purpose == "matrix" for result in fresh) < 2:
        return False
    tracked.results[cell.id] = replace(twin, trial=cell, same_run_as=twin.trial.id)
    process.emit(tracked.results[cell.id])
    return True


def can_stand_for_own_spawning(tracked: TrackedLoader) -> bool:
    """In a job that spawns its workers: whether served ones will do from here on.

    Its own cell must have passed with real ones, and a served one must have loaded a batch.
    """
    facts = tracked.facts
    if facts is None or facts.method != "spawn" or facts.stream or not facts.workers:
        return False
    control = Trial(tracked.key, process.rank, "forkserver", 1, "control")
    has_passed = any(c.as_configured and tracked.outcome_of(c) == "ok" for c in facts.trials)
    if has_passed and tracked.index_batches and tracked.outcome_of(control) is None:
        trial.run(tracked, control, by_fork_server=True)
    return tracked.outcome_of(control) == "ok"


def _doubt_fork_server(tracked: TrackedLoader, cell: Trial) -> None:
    """A library may not bear being forked after its import, which the job would not do to it."""
    served, spawned = (
        tracked.results.get(replace(cell, method=method).id) for method in ("forkserver", "spawn")
    )
    has_failed = served and served.by_fork_server and served.failure and served.stage != "start"
    if served and has_failed and spawned and spawned.outcome == "ok":
        why = "it fails only in workers forked after ddpdoctor had imported the script's libraries"
        _skip(tracked, served, why)


def _doubt_culprits(tracked: TrackedLoader, result: TrialEnded, opened_by_job: bool) -> None:
    real = [culprit for culprit in result.culprits if not pickling.is_lock_for_fork(culprit)]
    if not real:
        _skip(tracked, result, "the dataset holds a lock or queue that was made for forked workers")
    elif opened_by_job:
        why = "the job has used this dataset in its main process, as it has no workers"
        _skip(tracked, result, why)
    elif real != result.culprits:
        process.emit(replace(result, culprits=real))


def _has_put_its_data_away(tracked: TrackedLoader, result: TrialEnded) -> bool:
    """Whether the job's own cell, which passed while the script ran, fails after its end."""
    own = next((r for r in tracked.results.values() if r.trial.as_configured), None)
    is_late = process.plan.trains and progress.has_stepped and result.stage != "import"
    if not is_late or own is None or own.outcome != "ok" or result.outcome == "hang":
        return False
    control = replace(own.trial, purpose="control", as_configured=False)
    again = tracked.results.get(control.id) or trial.run(tracked, control)
    return again.outcome != "ok" and not again.batches  # or it may have come to a bad sample


def _skip(tracked: TrackedLoader, result: TrialEnded, why: str) -> None:
    """The later record of a trial replaces the earlier."""
    skipped = replace(result, outcome="skipped", failure=None, culprits=[], reason=why)
    tracked.results[result.trial.id] = skipped
    process.emit(skipped)
