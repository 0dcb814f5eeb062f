"""What the commands that run a job share: from the options to a plan, a run and a report."""

from __future__ import annotations

import difflib
import os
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
from ..runner import machine, nodes, scan_state, sequence, target
from ..runner.examination import Examination
from ..runner.rehearsal import Rehearsal
from ..runner.scanning import Scan
from . import options, output
from .progress import Display
from .reporting import Reporting

_DEFAULT_TIMEOUT = 3600.0


@dataclass
class Settings:
    words: Sequence[str] | None
    module: str | None
    python: str | None
    nproc: int | None
    world_size: int | None
    accelerator: str
    timeout: float | None
    sample_timeout: float | None
    allow_write: Sequence[str] | None
    offline: bool
    verbose: bool
    collate: str | None = None
    batch_size: int | None = None
    stop_at: str = "step"
    steps: int | None = None
    epochs: int | None = None
    max_batch_size: int | None = None
    shape_only: bool | None = None
    gpu_memory: str | None = None
    resume_args: str | None = None
    workers: str | None = None
    start_methods: str | None = None
    max_memory: str | None = None
    limit: int | None = None
    sample: float | None = None
    shard: str | None = None
    num_classes: int | None = None
    ignore_label: Sequence[int] | None = None
    state: str | None = None
    resume: bool = False

    @property
    def job_arguments(self) -> list[str]:
        return [*(self.words or ()), *options.parse_words(self.resume_args)]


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
    plan = _plan("rehearse" if command == "all" else command, settings, job, here)
    resume_arguments = options.parse_words(settings.resume_args)
    prepared = Prepared(job, plan, here, checks, policy, settings.timeout, resume_arguments)
    if command == "all":
        plan = prepared.scan_plan = _plan("scan-dataset", settings, job, here)
    if scans:
        _plan_scan(plan, settings, job)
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


def _plan(command: Command, settings: Settings, job: target.Target, here: Machine) -> Plan:
    options.require_positive(
        timeout=settings.timeout,
        sample_timeout=settings.sample_timeout,
        nproc=settings.nproc,
        world_size=settings.world_size,
        batch_size=settings.batch_size,
        limit=settings.limit,
        steps=settings.steps,
        epochs=settings.epochs,
        max_batch_size=settings.max_batch_size,
    )
    if settings.world_size and settings.world_size < (settings.nproc or 0):
        raise WrongUse(f"--world-size {settings.world_size} is less than --nproc {settings.nproc}")
    plan = Plan(
        command,
        job.python,
        workers=options.parse_workers(settings.workers),
        start_methods=options.parse_start_methods(settings.start_methods),
        accelerator=options.AcceleratorKind(settings.accelerator).value,
        nproc=settings.nproc,
        world_size=settings.world_size,
        max_memory=options.parse_size(settings.max_memory, "--max-memory"),
        shape_only=settings.shape_only,
        gpu_memory=options.parse_size(settings.gpu_memory, "--gpu-memory"),
        offline=settings.offline,
        stop_at_built=settings.stop_at == "built",
        cpus=here.cpus,
        free_memory=here.free_memory,
        writable=[_writable_folder(name) for name in settings.allow_write or ()],
        user_package=job.package,
    )
    plan.steps, plan.epochs = settings.steps or plan.steps, settings.epochs or plan.epochs
    plan.patient, plan.max_batch = bool(settings.steps or settings.epochs), settings.max_batch_size
    if settings.sample_timeout:
        plan.sample_timeout = plan.busy_timeout = settings.sample_timeout
    return plan


def _plan_scan(plan: Plan, settings: Settings, job: target.Target) -> None:
    options.require_positive(num_classes=settings.num_classes, sample=settings.sample)
    if (settings.sample or 0) > 1:
        raise WrongUse(f"--sample takes a fraction up to 1, such as 0.01, not {settings.sample:g}")
    if settings.ignore_label and not settings.num_classes:
        raise WrongUse("--ignore-label goes with --num-classes")
    plan.limit = settings.limit
    plan.sample, plan.shard = settings.sample, options.parse_shard(settings.shard)
    plan.num_classes, plan.ignore_labels = settings.num_classes, list(settings.ignore_label or ())
    plan.launch, plan.resume = nodes.launch_of_this_process(), settings.resume
    if plan.launch is None or not plan.launch.rank:
        plan.state_path = scan_state.prepare(settings.state, job, plan)
    if plan.launch is not None:
        plan.cpus = max(1, plan.cpus // nodes.ranks_on_this_node())


def _writable_folder(name: str) -> str:
    try:
        os.makedirs(name, exist_ok=True)  # Landlock can only allow a folder that exists
    except OSError as error:
        raise WrongUse(f"--allow-write {name} is not a folder: {error.strerror}") from error
    return os.path.realpath(name)
