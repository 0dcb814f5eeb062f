"""What the commands that run a job share: preparing it, running it and reporting on it."""

from __future__ import annotations

import difflib
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from .. import diagnosis
from ..errors import WrongUse
from ..evidence.job import Machine
from ..evidence.view import Evidence
from ..finding import Check
from ..protocol.plan import Command, Plan
from ..runner import machine, nodes, sequence, target
from ..runner.examination import Examination
from ..runner.rehearsal import Rehearsal
from ..runner.scanning import Scan
from . import options, output
from .planning import Settings, add_scan_options, plan_for
from .progress import Display
from .reporting import Reporting

_DEFAULT_TIMEOUT = 3600.0


def reject_stray_options(words: Sequence[str], known: list[str]) -> None:
    after_separator = len(sys.argv) - sys.argv.index("--") - 1 if "--" in sys.argv else 0
    for word in words[: len(words) - after_separator]:
        if word.startswith("-"):
            close = difflib.get_close_matches(word.partition("=")[0], known, n=1, cutoff=0.75)
            guess = f"Did you mean {close[0]}? " if close else ""
            hint = f"{guess}The script's own arguments go after --, as in: train.py -- {word}"
            raise WrongUse(f"no such option: {word}", hint)


@dataclass
class Prepared:
    target: target.Target
    plan: Plan
    machine: Machine
    checks: list[Check]
    policy: diagnosis.Policy
    timeout: float | None
    resume_arguments: list[str]
    # For `all`, whose `plan` is the rehearsal's.
    scan_plan: Plan | None = None

    def gather(self, display: Display) -> Evidence:
        for plan in filter(None, (self.plan, self.scan_plan)):
            seconds = self.timeout or (0 if plan.command == "scan-dataset" else _DEFAULT_TIMEOUT)
            plan.deadline = time.monotonic() + seconds if seconds else None
        if self.scan_plan is not None:
            plans = self.plan, self.scan_plan
            return sequence.run(self.target, plans, display, self.machine, self.resume_arguments)
        if self.plan.command == "rehearse":
            return Rehearsal(self.target, self.plan, display, self.resume_arguments).run(
                self.machine
            )
        kind = Scan if self.plan.command == "scan-dataset" else Examination
        return kind(self.target, self.plan, display).run(self.machine)


def prepare(
    command: Command | Literal["all"], settings: Settings, reporting: Reporting
) -> Prepared:
    python = target.find_python(settings.python) if settings.python else sys.executable
    words, scans = list(settings.words or ()), command in ("scan-dataset", "all")
    job = target.parse(words, python, settings.module, settings.collate, settings.batch_size, scans)
    if command == "rehearse" and job.is_object:
        raise WrongUse(f"{job.label} is not a job to rehearse", "Name the training script")
    if command == "all" and nodes.launch_of_this_process():
        hint = "Put the launch line after --. Only scan-dataset is shared among nodes"
        raise WrongUse("`all` starts the job's ranks itself, and does not run under torchrun", hint)
    checks, here = diagnosis.load_checks(), machine.describe()
    policy = reporting.prepare(checks)
    plan = plan_for("rehearse" if command == "all" else command, settings, job, here)
    resume_arguments = options.parse_words(settings.resume_args)
    prepared = Prepared(job, plan, here, checks, policy, settings.timeout, resume_arguments)
    if command == "all":
        plan = prepared.scan_plan = plan_for("scan-dataset", settings, job, here)
    if scans:
        add_scan_options(plan, settings, job)
        plan.outputs = reporting.paths()
    return prepared


def run(command: Command | Literal["all"], settings: Settings, reporting: Reporting) -> int:
    errors = output.console(stderr=True)
    if nodes.is_spare_slurm_task() and not settings.shard:
        errors.print("ddpdoctor: this node's first task examines the job")
        return 0
    job = prepare(command, settings, reporting)
    with Display(errors, job.target.label, settings.verbose) as display:
        evidence = job.gather(display)
    if job.plan.launch is not None and job.plan.launch.rank:
        errors.print(f"ddpdoctor: rank {job.plan.launch.rank} is done; rank 0 reports")
        return 0  # or the launcher would end the rank that reports
    reporting.save_evidence(evidence, job.checks, job.plan.shard, settings.job_arguments)
    report = diagnosis.diagnose(evidence, job.checks, job.policy)
    report.shard = job.plan.shard
    return reporting.deliver(report)
