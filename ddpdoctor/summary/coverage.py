"""Say what a run examined, what it did not, and what it relied on."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from ..evidence.devices import Accelerator, DeviceInChild, DeviceInThread, HandOff
from ..evidence.job import (
    Finished,
    NotExamined,
    Patched,
    PatchResult,
    Refusal,
    ScriptStarted,
    Usage,
)
from ..evidence.loaders import LoaderBuilt, LoaderTaken, Trial, TrialEnded
from ..evidence.rehearsal import Collective, LoopEnded, Stepped
from ..evidence.scan import BadSample, ScanEnded, ScanProgress
from ..evidence.units import counted
from ..evidence.view import Evidence, LoaderView
from ..finding import Cell, CellOutcome, LoaderSummary
from ..paths import place_text, shown
from . import environment, rehearsal, waiting

_STOPS = {
    "slow-forward": "its forward pass is slow here, and was not waited for",
    "endless": "it went on looping without training",
    "no-batches": "its loader delivered no batch to go on with",
    "built": "--stop-at built",
    "asked": "another process of the job had ended",
}
# What shows that a script without loaders was examined all the same.
_EXAMINED = (HandOff, DeviceInChild, DeviceInThread)
_REHEARSED = (Stepped, LoopEnded, Collective)
_BY_DESIGN = ("warning: ", "nonfinite: Inf")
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
            _scan(evidence, view),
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
    return Cell(trial.method, trial.workers, outcome, trial.as_configured, batches, round(rate, 1))


def _scan(evidence: Evidence, view: LoaderView) -> dict[str, Any] | None:
    if evidence.command != "scan-dataset":
        return None
    ended = evidence.about(view, ScanEnded)
    real = [scan for scan in ended if not scan.same_as]
    if ended and not real:
        return {"same_as": ended[0].same_as, "complete": True}
    progress = {record.pid: record for record in evidence.about(view, ScanProgress)}
    unfinished = [p for pid, p in progress.items() if pid not in {scan.pid for scan in real}]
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
        "nodes": max((scan.nodes for scan in real), default=1),
        "lost_nodes": [rank for scan in real for rank in scan.lost_nodes],
        "label_fields": sorted({path for scan in real for path in scan.label_fields}),
    }


def omissions(evidence: Evidence) -> list[NotExamined]:
    if evidence.command == "env":
        return []
    if evidence.command == "attach":
        return list(waiting.omissions(evidence))
    found = [*evidence.of(NotExamined), *_of_patches(evidence)]
    found += _of_script(evidence)
    found += rehearsal.omissions(evidence) if evidence.command == "rehearse" else ()
    for view in evidence.loaders:
        found += _of_scan(evidence, view) if evidence.command == "scan-dataset" else ()
        found += _of_loader(evidence, view)
    taken = {record.key for record in evidence.of(LoaderTaken)}
    found += [
        NotExamined(f"loader {built.name}", "the run ended before its turn", blocking=True)
        for built in evidence.of(LoaderBuilt)
        if built.key not in taken
    ]
    if not evidence.loaders and not any(omission.blocking for omission in found):
        found += _of_nothing(evidence)
    return list({(omission.what, omission.why): omission for omission in found}.values())


def _of_patches(evidence: Evidence) -> Iterator[NotExamined]:
    for batch in evidence.of(Patched):
        for result in batch.results:
            if result.outcome != "applied" and result.needed_for:
                yield NotExamined(result.needed_for, patch_trouble(batch, result), blocking=True)


def patch_trouble(batch: Patched, result: PatchResult) -> str:
    problem = "it is not there" if result.outcome == "missing" else result.error
    library = f"{batch.library} {batch.version}".strip()
    tried = f"; ddpdoctor was tried with {batch.tried_versions}" if batch.tried_versions else ""
    return f"{result.name} could not be patched{' in ' * bool(library)}{library} ({problem}){tried}"


def _of_nothing(evidence: Evidence) -> Iterator[NotExamined]:
    if not evidence.of(ScriptStarted):
        yield NotExamined("everything", "the command never started a Python script", blocking=True)
    elif evidence.command == "rehearse" and not any(map(evidence.of, (*_EXAMINED, *_REHEARSED))):
        why = "the script neither trained, nor built a loader, nor made a collective"
        yield NotExamined("everything", why, blocking=True)
    elif evidence.command != "rehearse" and not any(map(evidence.of, _EXAMINED)):
        why = "the script built no DataLoader"
        why += " before its first training steps" if evidence.reached_training else ""
        yield NotExamined(
            "data loading", f"{why}; to name a dataset, use file.py:name", blocking=True
        )


def _of_script(evidence: Evidence) -> Iterator[NotExamined]:
    if evidence.end.how == "interrupted":
        yield NotExamined("the rest of the run", "it was interrupted", blocking=True)
    if evidence.end.how == "diverged":
        yield NotExamined("the rest of the script", "its ranks fell out of step", blocking=True)
    for crash in evidence.crashes:
        what = (
            f"the script from {place_text(crash.failure.place)} on"
            if crash.failure.place
            else "the rest of the script"
        )
        if crash.kind == "stdin":
            why = "it waits for input on stdin, which a batch job does not have"
            yield NotExamined(what, why, blocking=True)
        elif crash.failure.attribution:
            yield NotExamined(what, crash.failure.attribution.text, blocking=crash.main)
        elif crash.main:
            yield NotExamined(what, "it crashed there", blocking=True)
    finishes = evidence.of(Finished)
    if (
        evidence.end.how in ("stalled", "exited")
        and not finishes
        and evidence.loaders
        and not evidence.crashes
    ):
        yield NotExamined("the rest of the script", "its process was lost in a trial")
    for finish in finishes if not evidence.reached_training and not evidence.crashes else ():
        if finish.reason in _STOPS and finish.place:
            what = f"loaders built after {place_text(finish.place)}"
            yield NotExamined(what, f"the script was stopped there: {_STOPS[finish.reason]}")
            break


def _of_loader(evidence: Evidence, view: LoaderView) -> Iterator[NotExamined]:
    facts = view.facts
    if not facts.framework and not facts.length:
        yield NotExamined(f"the folder {view.name}", "it has no images", blocking=True)
        return
    delivered = any(result.batches or result.failure for result in view.cells)
    if facts.length == 0 or (view.cells and not delivered and all(r.exhausted for r in view.cells)):
        # An empty validation set does not make a job that trains unexamined.
        why = (
            f"its dataset ({facts.dataset}) is empty" if not facts.length else "it yields no batch"
        )
        yield NotExamined(f"loader {view.name}", why, blocking=not evidence.reached_training)
        return
    results = {result.trial.id: result for result in view.results}
    skipped: dict[tuple[str, bool], list[Trial]] = {}
    for trial in facts.trials:
        result = results.get(trial.id)
        why = "the run ended before their turn"
        if result is not None:
            attribution = result.failure and result.failure.attribution
            why = attribution.text if attribution else result.reason
        if why:
            skipped.setdefault((why, result is None or trial.as_configured), []).append(trial)
    for (why, blocking), trials in skipped.items():
        yield NotExamined(f"{view.name} with {'; '.join(map(cell_name, trials))}", why, blocking)
    for result in view.results:
        if result.trial.purpose == "sampler" and result.failure and result.failure.attribution:
            yield NotExamined(f"loader {view.name}", result.failure.attribution.text, blocking=True)
    is_matrix = facts.trials and evidence.command == "check" and not facts.assumed
    if is_matrix and not any(map(view.is_like_job, facts.trials)):
        # What fails in every cell that was tried may well fail in that one.
        is_bleak = all(result.failure for result in view.cells if result.trial.workers)
        why = "--start-methods or --workers left that out"
        yield NotExamined(
            f"{view.name} as the job runs it", why, is_bleak and any(r.failure for r in view.cells)
        )
    if facts.capped:
        most = max(trial.workers for trial in facts.trials)
        why = (
            f"{most} stood for them, as this machine is small; --workers {facts.workers} runs them"
        )
        yield NotExamined(f"{view.name} with all its {facts.workers} workers", why)


def _of_scan(evidence: Evidence, view: LoaderView) -> Iterator[NotExamined]:
    if evidence.is_not_set_up(view):
        raised = [b.failure.headline for b in evidence.about(view, BadSample) if b.kind == "error"]
        why = "it has no loader by the first training step, and does not load without one"
        yield NotExamined(f"dataset {view.name}", f"{why} ({raised[0]})" if raised else why)
        return
    scan = _scan(evidence, view) or {}
    ended = evidence.about(view, ScanEnded)
    if not scan["complete"]:
        why = next((s.cut_short for s in ended if s.cut_short), "the run ended first")
        left = scan["total"] - scan["scanned"] if scan["total"] else 0
        amount = f"{left:,} of {scan['total']:,} samples" if left > 0 else "the remaining samples"
        is_shared = why == ScanEnded.OTHER_SHARDS
        why = "they are in other shards" if is_shared else why
        yield NotExamined(f"{amount} of {view.name}", why, True, in_other_shards=is_shared)
    elif scan.get("scanned") == 0 and view.facts.length != 0:
        yield NotExamined(
            f"loader {view.name}", "it yields no sample", not evidence.reached_training
        )
    # What most samples warn of, or hold as a mask, is no fault of each.
    counts = [(topic, n) for scan in ended for topic, n in scan.unlisted.items()]
    if unlisted := sum(n for topic, n in counts if not topic.startswith(_BY_DESIGN)):
        what = f"{counted(unlisted, 'more bad sample')} of {view.name}"
        yield NotExamined(what, "there are too many to list; fix those shown and scan again")
    if sum(not s.same_as for s in ended) > 1 and evidence.world_size > evidence.ranks_run:
        what = f"the samples of {view.name} on ranks {evidence.ranks_run} and up"
        yield NotExamined(what, "each rank has its own; --nproc runs more ranks", blocking=True)
    ours: dict[str, set[str]] = {}
    for bad in evidence.about(view, BadSample):
        if bad.failure.attribution:
            why = bad.failure.attribution.text if len(ours) < 3 else next(iter(ours))
            ours.setdefault(why, set()).add(str(bad.sample.index))
    for why, indexes in ours.items():
        yield NotExamined(f"{counted(len(indexes), 'sample')} of {view.name}", why, blocking=True)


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
    lines += rehearsal.lines(evidence) if evidence.command == "rehearse" else ()
    for seen in evidence.of(Accelerator)[-1:]:
        name = seen.kind.upper()
        lines.append(("devices", f"a stand-in for {name}" if seen.simulated else f"{name}, real"))
    return lines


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
