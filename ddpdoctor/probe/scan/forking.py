"""Scanners are forks. Tell a bad sample from a lock or a library that does not survive a fork."""

from __future__ import annotations

from ...evidence.base import Attribution
from ...evidence.loaders import Trial
from ..core.process import process
from ..loaders import inventory, matrix, trial
from ..loaders.tracked_loader import TrackedLoader
from .assignment import Assignment
from .results import Fault
from .sweep import Sweep

_MOST_TRIALS = 3
_OURS = Attribution(
    "probe", "rerun", "loading fails in a fork, as the scan uses, but works in a spawned worker"
)


def clear_samples(tracked: TrackedLoader, job: Assignment, sweep: Sweep) -> None:
    """If the job's own loader then fails on such a sample, that is the finding."""
    if not job.facts.framework or job.facts.is_idle:
        return
    for tried, alike in _suspects(job, sweep)[:_MOST_TRIALS]:
        if not process.is_out_of_time() and _loads_when_spawned(tracked, job, tried):
            sweep.withdraw(alike, _OURS)


def _suspects(job: Assignment, sweep: Sweep) -> list[tuple[Fault, list[Fault]]]:
    """For each way of failing, the fault to try and all that it stands for."""
    results = sweep.results
    fatal = [
        fault
        for _, fault in sorted(results.faults.items())
        if fault.kind in ("hang", "crash", "error") and not fault.failure.attribution
    ]
    has_loaded_none = len(fatal) + results.unlisted["error"] >= results.count
    if not has_loaded_none and job.facts.workers and job.facts.method == "fork":
        return []
    ways: dict[str, list[Fault]] = {}
    for fault in fatal:
        if has_loaded_none or fault.kind != "error":
            ways.setdefault(f"{fault.kind} {fault.failure.place}", []).append(fault)
    # One that comes and goes could pass by chance. A stream cannot be asked for a later sample.
    steady = {id(f) for f in (fatal if has_loaded_none and job.facts.stream else sweep.repeated)}
    tried = [(next((f for f in alike if id(f) in steady), None), alike) for alike in ways.values()]
    return [(fault, alike) for fault, alike in tried if fault is not None]


def _loads_when_spawned(tracked: TrackedLoader, job: Assignment, fault: Fault) -> bool:
    control = Trial(tracked.key, process.rank, "spawn", 1, "control")
    if not matrix.fits_in_memory(control, inventory.take(tracked)):
        return False
    planned = tracked.index_batches
    if not job.facts.stream:
        key = job.keys[fault.position]
        tracked.index_batches = [[key] if tracked.loader._auto_collation else key]
    try:
        result = trial.run(tracked, control)
    finally:
        tracked.index_batches = planned
    return result.outcome == "ok" and result.batches > 0
