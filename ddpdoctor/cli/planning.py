"""Turn the options of a command that runs a job into its plan."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass

from ..errors import WrongUse
from ..evidence.job import Machine
from ..protocol.plan import Command, Plan
from ..runner import nodes, scan_state, target
from . import options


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


def plan_for(command: Command, settings: Settings, job: target.Target, here: Machine) -> Plan:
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


def add_scan_options(plan: Plan, settings: Settings, job: target.Target) -> None:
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
