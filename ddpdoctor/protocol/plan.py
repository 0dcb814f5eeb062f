"""What the runner asks of the probe, and where the two meet on disk."""

from __future__ import annotations

import os
import signal
from dataclasses import dataclass, field
from typing import Literal

from ..evidence.base import Value
from ..evidence.loaders import Outcome
from ..evidence.rehearsal import SidePurpose
from ..evidence.resuming import ResumeOption

Command = Literal["check", "scan-dataset", "rehearse"]
FOLDER_VARIABLE = "DDPDOCTOR_RUN"
DEVICE_LISTS = {"cuda": "CUDA_VISIBLE_DEVICES", "npu": "ASCEND_RT_VISIBLE_DEVICES"}
# Signals that training code leaves alone; Slurm scripts take SIGUSR1 and SIGUSR2.
NUDGE_SIGNAL = signal.SIGURG
STACK_SIGNAL = getattr(signal, "SIGRTMAX", signal.SIGIO + 1) - 1


@dataclass
class Launch(Value):
    """ddpdoctor itself was started by torchrun, to share a scan among nodes."""

    address: str
    port: int
    rank: int
    size: int
    hosts_store: bool
    run: str


@dataclass
class Plan(Value):
    command: Command
    python: str
    workers: list[int] | None = None
    start_methods: list[str] | None = None
    accelerator: Literal["auto", "cuda", "npu", "none"] = "auto"
    nproc: int | None = None
    world_size: int | None = None
    # A sample may wait this long, or compute for `busy_timeout`.
    sample_timeout: float = 30.0
    busy_timeout: float = 90.0
    # The script may do nothing for this long.
    idle_timeout: float = 90.0
    max_memory: int | None = None
    limit: int | None = None
    sample: float | None = None
    shard: list[int] | None = None  # its number from 0, and how many there are
    launch: Launch | None = None
    num_classes: int | None = None
    ignore_labels: list[int] = field(default_factory=list)
    state_path: str = ""
    resume: bool = False
    # The reports that we write, which are no change to a dataset that lies beside them.
    outputs: list[str] = field(default_factory=list)
    # On the monotonic clock, which all processes share.
    deadline: float | None = None
    offline: bool = False
    stop_at_built: bool = False
    cpus: int = 1
    free_memory: int = 0
    writable: list[str] = field(default_factory=list)
    # How the paths of download caches begin. New files there are really written.
    caches: list[str] = field(default_factory=list)
    # Folders of installed packages that count as the user's own code.
    user_package: str = ""
    # A rehearsal's turns. If it is patient, a slow loop gets all of them.
    steps: int = 12
    epochs: int = 2
    patient: bool = False
    max_batch: int | None = None
    # None while it is left to the job's size and speed.
    shape_only: bool | None = None
    gpu_memory: int | None = None
    # Set in a short further run, which examines no loaders.
    side_run: SidePurpose | Literal[""] = ""
    # In a run that resumes: how the job is told to, and whether it has training left to do.
    resume_option: ResumeOption | None = None
    resumes_midway: bool = False
    # For `fix`: the files to run in place of the real ones, with a character for each byte.
    patched: dict[str, str] = field(default_factory=dict)
    is_seeded: bool = False
    # The lists of devices that ddpdoctor itself was started with, by variable.
    shells_devices: dict[str, str] = field(default_factory=dict)
    # The job is a shell script, which may run several programs that train.
    has_stages: bool = False
    # The launch line is ours, since the script needed one.
    adds_launcher: bool = False
    # Each rank runs in a process group that answers for the others.
    makes_up_peers: bool = False
    # With that, rank 0 and one more can be shown the real job's size. 0 is for the last rank.
    at_real_size: bool = False
    second_rank: int = 0

    # Learnt from earlier attempts.
    attempt: int = 0
    settled: dict[str, Outcome] = field(default_factory=dict)
    examine_when_built: list[str] = field(default_factory=list)
    real_batches: bool = False
    may_ask_for_launcher: bool = False
    # End the attempt if a launch line has more ranks than run here, to try those first.
    stops_at_large_launch: bool = False
    # The script needs more devices than this machine has.
    needs_stand_in: bool = False
    # How many the stand-in offers, where the script cannot do with the default.
    devices: int = 0
    # The script cannot do without a library of kernels that was hidden from it.
    shows_kernels: bool = False
    # A later stage of a shell script needs what an earlier one makes by training.
    runs_stages_through: bool = False
    # Why the run became shape-only by itself.
    too_large: str = ""
    # Its made-up values are those of a model that is always right.
    is_hopeful: bool = False
    # The script does not get to a training step, so a scan does not wait for that.
    scans_at_once: bool = False
    # The loaders that a rehearsal has seen to deliver batches as the job runs them.
    working_loaders: list[str] = field(default_factory=list)
    # A rehearsal may bring an epoch's last batch forward.
    deals_last: bool = True
    # A scan lets the job train, shortened, to see what becomes of these datasets.
    awaited_datasets: list[str] = field(default_factory=list)

    @property
    def stops_early(self) -> bool:
        """After a few steps."""
        return self.side_run not in ("", "forecast")

    @property
    def trainers_epochs(self) -> int:
        """A run that resumes from the end has the usual number behind it."""
        return self.epochs + bool(self.side_run and not self.resumes_midway)

    @property
    def trains(self) -> bool:
        return self.command == "rehearse" or bool(self.awaited_datasets) or self.runs_stages_through


def scan_of(loader: str) -> str:
    """Its scan's key in `Plan.settled`."""
    return f"scan-{loader}"


class RunFolder:
    """The scratch folder of one attempt."""

    def __init__(self, root: str) -> None:
        self.root = root
        self.plan = os.path.join(root, "plan.json")
        self.evidence = os.path.join(root, "evidence.jsonl")
        self.journal = os.path.join(root, "journal")
        self.layer = os.path.join(root, "layer")
        self.tmp = os.path.join(root, "tmp")
        self.boot = os.path.join(root, "boot")
        self.shims = os.path.join(root, "bin")
        self.reserve = os.path.join(root, "reserve")
        self.notes = os.path.join(root, "notes")

    def note(self, name: str) -> str:
        """A small file through which processes signal to each other."""
        return os.path.join(self.notes, name)

    def stack(self, pid: int) -> str:
        return self.note(f"stack-{pid}")

    def heartbeat(self, pid: int) -> str:
        return self.note(f"heartbeat-{pid}")

    def opened(self, pid: int) -> str:
        return self.note(f"opened-{pid}")

    def top_flag(self, pid: int) -> str:
        """This is the process that ddpdoctor itself started."""
        return self.note(f"top-{pid}")

    def shutdown_flag(self, pid: int) -> str:
        return self.note(f"shutdown-{pid}")

    @property
    def clock(self) -> str:
        return self.note("clock")

    @property
    def too_large(self) -> str:
        return self.note("too-large")

    def stop_flag(self, trial: str) -> str:
        return self.note(f"stop-{trial}")

    @property
    def midway(self) -> RunFolder:
        """The layer and the journal, as they were a step after the job had saved."""
        return RunFolder(os.path.join(self.root, "midway"))

    def kept_flag(self, stage: int, steps: int) -> str:
        return self.note(f"kept-{stage}-{steps}")

    def finish_flag(self, stage: int) -> str:
        return self.note(f"finish-{stage}")

    def go_on_flag(self, stage: int) -> str:
        """A scan has batches to try on the model, so the ranks are to go past their first step."""
        return self.note(f"go-on-{stage}")

    def ended_flag(self, stage: int) -> str:
        return self.note(f"ended-{stage}")

    def leave_flag(self, stage: int) -> str:
        """The stopped processes of this stage are to exit, so that their shell script goes on."""
        return self.note(f"leave-{stage}")
