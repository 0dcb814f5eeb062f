"""Notes on speed. They follow from this machine, so they never fail a run."""

from __future__ import annotations

from collections.abc import Iterator

from ddpdoctor.evidence.devices import Accelerator
from ddpdoctor.evidence.loaders import Trial
from ddpdoctor.evidence.measures import Inspected
from ddpdoctor.evidence.units import counted
from ddpdoctor.evidence.view import Evidence, LoaderView
from ddpdoctor.finding import Finding, Fix, check

from . import deliveries

# Few training steps take longer than this, so a loader that does keeps the device waiting.
_SLOW_BATCH_SECONDS = 0.1
_MOSTLY = 0.5


def _runs_elsewhere(evidence: Evidence) -> bool:
    """A job that looks for a device which is not here will have other CPUs too."""
    return any(seen.simulated for seen in evidence.of(Accelerator)[-1:])


def _shares_of_time(evidence: Evidence, trial: Trial) -> tuple[float, float]:
    """How much of it goes to loading samples, and how much to waiting while doing so."""
    batches = [batch for share in evidence.timed_batches(trial) for batch in share]
    seconds = sum(batch.seconds for batch in batches) or 1.0
    loading = sum(batch.load_seconds for batch in batches) / seconds
    return loading, max(0.0, loading - sum(batch.cpu_seconds for batch in batches) / seconds)


def _least_crowded(view: LoaderView) -> Trial | None:
    """Several workers on few CPUs wait for each other, which would pass for a slow disk."""
    trials = [result.trial for result in deliveries.working_cells(view)]
    return min(trials, key=lambda trial: max(trial.workers, 1), default=None)


def _mostly_waits(evidence: Evidence, view: LoaderView) -> bool:
    trial = _least_crowded(view)
    if trial is None or trial.workers > evidence.machine.cpus:
        return False
    return _shares_of_time(evidence, trial)[1] >= _MOSTLY


@check("cpu-oversubscribed")
def cpu_oversubscribed(evidence: Evidence) -> Iterator[Finding]:
    """A node's ranks together start more workers that compute than the container has CPUs."""
    machine, ranks = evidence.machine, evidence.ranks_per_node
    views = [view for view in evidence.loaders if not view.facts.assumed]
    view = max(views, key=lambda view: view.facts.workers, default=None)
    if view is None or view.facts.workers * ranks <= machine.cpus:
        return
    if not _runs_elsewhere(evidence) and not _is_slow_for_waiting(evidence, view):
        workers = view.facts.workers
        each = f" ({workers} x {ranks} ranks)" if ranks > 1 else ""
        yield Finding(
            "note",
            f"{view.name} starts {workers * ranks} workers{each} on {counted(machine.cpus, 'CPU')}",
            view.facts.place,
            Fix(
                "If the job runs with these CPUs, use "
                f"num_workers={max(1, machine.cpus // ranks)} or ask for more CPUs."
            ),
            [("limit", f"set by {machine.cpus_source}")],
            {"workers": workers * ranks, "cpus": machine.cpus},
            loader=view.name,
        )


def _is_slow_for_waiting(evidence: Evidence, view: LoaderView) -> bool:
    return _mostly_waits(evidence, view) and _is_slow(evidence, view, workers=1)


def _is_slow(evidence: Evidence, view: LoaderView, workers: int) -> bool:
    """Even if each of that many workers were as fast as one alone."""
    trial = _least_crowded(view)
    rate = evidence.samples_per_second(trial) / max(trial.workers, 1) if trial else 0.0
    return 0 < rate * max(workers, 1) * _SLOW_BATCH_SECONDS <= (view.facts.batch_size or 1)


def _advice(evidence: Evidence, view: LoaderView, rates: dict[int, float]) -> str:
    """Empty where this machine's figures say nothing of the job."""
    workers = view.facts.workers
    if _mostly_waits(evidence, view):
        return "Use more workers, or bring the data to a local disk."
    if not workers:
        return "Give it workers, or do this work once, before training."
    if _runs_elsewhere(evidence):
        return ""
    has_spare_cpus = workers * evidence.ranks_per_node < evidence.machine.cpus
    if has_spare_cpus and rates[max(rates)] == max(rates.values()):
        return "Use more workers, or do this work once, before training."
    return "Ask for more CPUs, or do this work once, before training."


@check("slow-loader")
def slow_loader(evidence: Evidence) -> Iterator[Finding]:
    """A loader that the job trains on takes more than a tenth of a second for a batch."""
    for view in evidence.loaders if evidence.command != "scan-dataset" else ():
        cells, alone = deliveries.working_cells(view), _least_crowded(view)
        if alone is None or not view.is_like_job(cells[0].trial) or evidence.validates_on(view):
            continue
        rates = {r.trial.workers: evidence.samples_per_second(r.trial) for r in reversed(cells)}
        advice = _advice(evidence, view, rates)
        if not advice or not _is_slow(evidence, view, view.facts.workers):
            continue
        loading, waiting = _shares_of_time(evidence, alone)
        details = [
            (
                "rates",
                "; ".join(f"{rates[n]:,.1f}/s with {counted(n, 'worker')}" for n in sorted(rates)),
            ),
            (
                "time",
                f"{loading:.0%} loading ({waiting:.0%} waiting), {1 - loading:.0%} collating",
            ),
        ]
        busiest = next((r for r in evidence.about(view, Inspected) if r.busiest), None)
        details += [("this line", f"takes {busiest.busiest_share:.0%} of it")] if busiest else []
        yield Finding(
            "note",
            f"{view.name} delivers {rates[cells[0].trial.workers]:,.1f} samples a second",
            (busiest and busiest.busiest) or view.facts.dataset_place,
            Fix(advice),
            details,
            {"samples_per_second": {str(n): round(rates[n], 2) for n in sorted(rates)}},
            loader=view.name,
        )
