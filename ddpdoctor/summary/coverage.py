"""Say what a run examined, and what it relied on."""

from __future__ import annotations

from typing import Any

from ..evidence.devices import Accelerator
from ..evidence.job import (
    Finished,
    Patched,
    PatchResult,
    Refusal,
    Usage,
)
from ..evidence.loaders import Trial, TrialEnded
from ..evidence.scan import ScanEnded, ScanProgress, distinct
from ..evidence.units import counted
from ..evidence.view import Evidence, LoaderView
from ..finding import Cell, CellOutcome, LoaderSummary
from ..paths import place_text, shown
from . import environment, extremes, forecast, real_size, rehearsal, shape_only, waiting

_WORST_FIRST = ("crash", "hang", "error", "wrong-data", "ok", "skipped")


def cell_name(trial: Trial) -> str:
    return f"{trial.method}, {counted(trial.workers, 'worker')}" if trial.workers else "no workers"


def loader_summaries(evidence: Evidence, wrong_data: set[str]) -> list[LoaderSummary]:
    return [
        LoaderSummary(
            view.name,
            view.facts.place,
            view.facts.dataset,
            view.facts.length,
            view.facts.batch_size,
            view.facts.workers,
            view.facts.method,
            len(view.ranks),
            [_cell(evidence, view, trial, wrong_data) for trial in view.facts.trials],
            scan_extent(evidence, view),
        )
        for view in evidence.loaders
    ]


def _outcome(result: TrialEnded, wrong_data: set[str]) -> CellOutcome:
    if result.failure and result.failure.attribution:
        return "skipped"
    is_silent = result.outcome == "ok" or (
        result.failure and result.failure.type == "StopIteration"
    )
    return "wrong-data" if is_silent and result.trial.id in wrong_data else result.outcome


def _cell(evidence: Evidence, view: LoaderView, trial: Trial, wrong_data: set[str]) -> Cell:
    same = [
        r for r in view.cells if (r.trial.method, r.trial.workers) == (trial.method, trial.workers)
    ]
    outcomes: list[CellOutcome] = ["skipped", *(_outcome(r, wrong_data) for r in same)]
    outcome = min(outcomes, key=_WORST_FIRST.index)
    batches = same[0].batches if same else 0
    rate = evidence.samples_per_second(trial) if outcome in ("ok", "wrong-data") else 0.0
    cell = Cell(trial.method, trial.workers, outcome, trial.as_configured, batches, round(rate, 1))
    cell.by_fork_server = any(result.by_fork_server for result in same)
    cell.shares_run = any(result.same_run_as for result in same)
    return cell


def scan_extent(evidence: Evidence, view: LoaderView) -> dict[str, Any] | None:
    if evidence.command != "scan-dataset":
        return None
    # A scan that ran again in a later attempt counts as it went then.
    attempt = max((record.attempt for record in evidence.about(view, ScanProgress)), default=0)
    ended = [scan for scan in evidence.about(view, ScanEnded) if scan.attempt >= attempt]
    real = distinct(ended)
    if ended and not real:
        return {"same_as": ended[0].same_as, "complete": True}
    progress = {r.pid: r for r in evidence.about(view, ScanProgress) if r.attempt == attempt}
    finished = {scan.pid for scan in ended if not scan.same_as}
    unfinished = [p for pid, p in progress.items() if pid not in finished]
    parts: list[ScanEnded | ScanProgress] = [*real, *unfinished]
    totals = [part.total for part in real] + [view.facts.length for _ in unfinished]
    return {
        "scanned": sum(part.done for part in parts),
        "total": None
        if None in totals
        else sum(filter(None, totals))
        if parts
        else view.facts.length,
        "complete": bool(real) and not unfinished and not any(scan.cut_short for scan in real),
        "seconds": round(sum(scan.seconds for scan in real), 2),
        "processes": max((scan.processes for scan in real), default=0),
        "resumed": sum(scan.resumed for scan in real),
        "repeats": sum(scan.repeats for scan in real),
        "nodes": max((scan.nodes for scan in real), default=1),
        "lost_nodes": [rank for scan in real for rank in scan.lost_nodes],
        "label_fields": sorted({path for scan in real for path in scan.label_fields}),
        "limits": extremes.as_data(evidence, view),
    }


def patch_trouble(batch: Patched, result: PatchResult) -> str:
    problem = "it is not there" if result.outcome == "missing" else result.error
    library = f"{batch.library} {batch.version}".strip()
    tried = f"; ddpdoctor was tried with {batch.tried_versions}" if batch.tried_versions else ""
    return f"{result.name} could not be patched{' in ' * bool(library)}{library} ({problem}){tried}"


def run_summary(evidence: Evidence) -> list[tuple[str, str]]:
    if evidence.command == "env":
        return environment.lines(evidence)
    if evidence.command == "attach":
        return list(waiting.lines(evidence))
    lines = []
    finishes = evidence.of(Finished)
    step = next((finish for finish in finishes if finish.reason == "step"), None)
    if step is not None and evidence.command != "rehearse":
        where = f" ({place_text(step.place)})" if step.place else ""
        lines.append(("script", f"ran up to its first training step{where}"))
    elif finishes and all(finish.reason == "end" for finish in finishes) and not evidence.crashes:
        lines.append(("script", "ran to its end"))
    if evidence.ranks_run > 1:
        real = evidence.world_size
        of_all = f" of {real}" if real > evidence.ranks_run else ""
        verb = "ranks rehearsed" if evidence.command == "rehearse" else "were run"
        lines.append(("ranks", f"{evidence.ranks_run}{of_all} {verb}"))
    lines += real_size.lines(evidence)
    lines += rehearsal.lines(evidence) if evidence.command == "rehearse" else ()
    lines += extremes.lines(evidence)
    for seen in evidence.of(Accelerator)[-1:]:
        name = seen.kind.upper()
        lines.append(("devices", f"a stand-in for {name}" if seen.simulated else f"{name}, real"))
    return [*lines, *shape_only.lines(evidence), *forecast.lines(evidence)]


def usage(evidence: Evidence) -> list[dict[str, Any]]:
    points = evidence.of(Usage)
    return [
        {"seconds": round(p.time - points[0].time, 1), "memory": p.memory, "scanned": p.scanned}
        for p in points
    ]


def guard_summary(evidence: Evidence) -> dict[str, Any]:
    refused = dict.fromkeys((refusal.kind, refusal.what) for refusal in evidence.of(Refusal))
    return {
        "protection": "" if evidence.command == "attach" else evidence.machine.guard,
        "diverted": [shown(path) for path in evidence.end.diverted],
        "written": [shown(path) for path in evidence.end.written],
        "refused": [{"kind": kind, "what": what} for kind, what in refused],
    }
