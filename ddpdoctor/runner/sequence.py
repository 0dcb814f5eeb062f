"""`all`: a rehearsal, which has the matrix in it, and then a scan, which takes longest."""

from __future__ import annotations

import time
from dataclasses import replace

from ..evidence.base import Record
from ..evidence.job import JobEnded, Machine, Part
from ..evidence.view import Evidence, LoaderView
from ..protocol.plan import Plan
from .attempt import Observer
from .examination import Examination
from .rehearsal import Rehearsal
from .scanning import Scan
from .target import Target


def _has_worked(view: LoaderView) -> bool:
    own = [result for result in view.cells if result.trial.as_configured]
    return bool(own) and all(result.outcome == "ok" and result.batches for result in own)


def run(
    target: Target,
    plans: tuple[Plan, Plan],
    observer: Observer,
    machine: Machine,
    resume_arguments: list[str],
) -> Evidence:
    plan, scan_plan = plans
    parts: list[Part] = []

    def examine(examination: Examination, stage: str) -> Evidence:
        observer.on_stage(stage)
        started = time.monotonic()
        evidence = examination.run(machine)
        parts.append(Part(evidence.command, evidence.records, time.monotonic() - started))
        return evidence

    seen = None
    if target.is_object and not target.is_folder:  # it has no training
        seen = examine(Examination(target, replace(plan, command="check"), observer), "check")
    elif not target.is_folder:
        rehearsal = Rehearsal(target, plan, observer, resume_arguments)
        seen = examine(rehearsal, "check and rehearse")
        scan_plan = rehearsal.fitted(scan_plan)
    has_time = not scan_plan.deadline or time.monotonic() < scan_plan.deadline
    if seen is None or (seen.loaders and has_time and not observer.interrupted):
        met = seen.loaders if seen else []
        scan_plan.working_loaders = [view.facts.key for view in met if _has_worked(view)]
        examine(Scan(target, scan_plan, observer, [view.facts for view in met]), "scan-dataset")
    end = JobEnded("interrupted" if observer.interrupted else "done")
    records: list[Record] = [machine, *parts, end]
    return Evidence("all", target.label, records)
