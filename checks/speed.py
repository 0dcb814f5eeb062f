"""Notes on speed. They follow from this machine, so they never fail a run."""

from __future__ import annotations

from collections.abc import Iterator

from ddpdoctor.evidence.measures import Inspected
from ddpdoctor.evidence.units import counted
from ddpdoctor.evidence.view import Evidence
from ddpdoctor.finding import Finding, Fix, check

from . import deliveries

# Few training steps take longer than this, so a loader that does keeps the device waiting.
_SLOW_BATCH_SECONDS = 0.1


@check("cpu-oversubscribed")
def cpu_oversubscribed(evidence: Evidence) -> Iterator[Finding]:
    """A node's ranks together start more workers than the container has CPUs."""
    machine, ranks = evidence.machine, evidence.ranks_per_node
    views = [view for view in evidence.loaders if not view.facts.assumed]
    view = max(views, key=lambda view: view.facts.workers, default=None)
    if view is not None and view.facts.workers * ranks > machine.cpus:
        workers = view.facts.workers
        each = f" ({workers} x {ranks} ranks)" if ranks > 1 else ""
        yield Finding(
            "note",
            f"{view.name} starts {workers * ranks} workers{each} on {counted(machine.cpus, 'CPU')}",
            view.facts.place,
            Fix(
                "If the job runs with these CPUs and loading computes more than it waits, use "
                f"num_workers={max(1, machine.cpus // ranks)} or ask for more CPUs."
            ),
            [("limit", f"set by {machine.cpus_source}")],
            {"workers": workers * ranks, "cpus": machine.cpus},
            loader=view.name,
        )


@check("slow-loader")
def slow_loader(evidence: Evidence) -> Iterator[Finding]:
    """The loader, as the job runs it, takes more than a tenth of a second for a batch."""
    for view in evidence.loaders if evidence.command != "scan-dataset" else ():
        cells = deliveries.working_cells(view)
        if not cells or not view.is_like_job(cells[0].trial):
            continue
        rate = evidence.samples_per_second(cells[0].trial)
        if not rate or (view.facts.batch_size or 1) / rate < _SLOW_BATCH_SECONDS:
            continue
        rates = {r.trial.workers: evidence.samples_per_second(r.trial) for r in reversed(cells)}
        batches = [batch for share in evidence.timed_batches(cells[0].trial) for batch in share]
        seconds = sum(batch.seconds for batch in batches)
        loading = sum(batch.load_seconds for batch in batches) / seconds
        waiting = max(0.0, loading - sum(batch.cpu_seconds for batch in batches) / seconds)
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
        advice = "Use more workers, or bring the data to a local disk."
        if waiting < 0.5:
            advice = "Use more workers and CPUs, or do this work once, before training."
        yield Finding(
            "note",
            f"{view.name} delivers {rate:,.1f} samples a second",
            (busiest and busiest.busiest) or view.facts.dataset_place,
            Fix(advice),
            details,
            {"samples_per_second": {str(n): round(rates[n], 2) for n in sorted(rates)}},
            loader=view.name,
        )
