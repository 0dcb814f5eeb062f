"""Records about loaders and the trials that run them."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal

from .base import Failure, Frame, Record, Value
from .job import Culprit
from .measures import Draws

Purpose = Literal["matrix", "sampler", "next-epoch", "inspect", "control"]
Outcome = Literal["ok", "error", "crash", "hang", "skipped"]
# How far a batch had come. It is empty where nothing went wrong.
Stage = Literal[
    "", "idle", "import", "unpickle", "start", "init", "sampler", "sample", "collate", "send",
    "receive", "pin",
]  # fmt: skip
# Who chose a loader's start method.
MethodSource = Literal["default", "multiprocessing_context", "set_start_method", "parent"]
START_METHODS = ("fork", "spawn", "forkserver")
# However slow the machine, a rank's stream is read this far in search of its end, or the run says
# that it was not. Either number will do.
STREAM_BATCHES, STREAM_SAMPLES = 300, 5000


@dataclass
class Trial(Value):
    """One run of a loader."""

    loader: str
    rank: int
    method: str | None
    workers: int
    purpose: Purpose = "matrix"
    # With the job's own start method and number of workers.
    as_configured: bool = False

    @property
    def id(self) -> str:
        return f"{self.loader}-{self.rank}-{self.purpose}-{self.method}-{self.workers}"


@dataclass
class LoaderBuilt(Record):
    key: str
    name: str
    place: Frame | None


@dataclass
class LoaderTaken(Record):
    """No longer waiting: it is being examined, was sent to a rank, or was rebuilt."""

    key: str


@dataclass
class Loader(Record):
    """A loader as it was when its examination began."""

    key: str
    name: str
    place: Frame | None
    dataset: str
    dataset_place: Frame | None
    length: int | None
    stream: bool
    batch_size: int | None
    drop_last: bool
    workers: int
    method: str
    method_source: MethodSource
    prefetch: int
    persistent: bool
    pin_memory: bool
    sampler: str
    shuffled: bool
    collate: str
    default_collate: bool
    init_place: Frame | None
    world_size: int
    without_grad: bool
    # Made by ddpdoctor around a bare dataset, so its settings are not the job's.
    assumed: bool
    # The job's own worker count is more than this machine holds, so fewer stand for it.
    capped: bool = False
    trials: list[Trial] = field(default_factory=list)
    # The job had begun to iterate it.
    iterated: bool = False
    seed: int = 0
    # "torch" or "paddle"; empty for a folder.
    framework: str = "torch"
    uses_shared_memory: bool = True
    epoch_batches: int | None = None
    # For each rank of the real job, where that has more and they can be worked out.
    real_batches: list[int] | None = None
    # Pairs of a rank and its number of batches, for those that ran at the real size.
    batches_seen: list[tuple[int, int]] = field(default_factory=list)
    # A library shares its batches out among the ranks afterwards.
    split_later: bool = False
    # It has no samples because it was given none of the data that the job has.
    is_empty_part: bool = False
    # A trainer owns the loop over it, and moves each batch to the device.
    is_read_by_trainer: bool = False

    @property
    def is_idle(self) -> bool:
        """Made around a dataset that the job had not yet given a loader."""
        return self.assumed and self.batch_size is None and bool(self.framework)


def is_same_loader(tried: Any, scanned: Any) -> bool:
    """Of two runs' facts or summaries. A scan has a trainer build its loaders at another line."""
    has_same_data = (tried.dataset, tried.length) == (scanned.dataset, scanned.length)
    is_named_alike = tried.name == scanned.name or scanned.batch_size is None
    return bool(tried.place == scanned.place or (has_same_data and is_named_alike))


@dataclass
class TrialStarted(Record):
    trial: Trial


@dataclass
class TrialEnded(Record):
    trial: Trial
    outcome: Outcome
    batches: int = 0
    # The loader stopped by itself, after `batches` of the `expected` ones.
    exhausted: bool = False
    expected: int | None = None
    stage: Stage = ""
    failure: Failure | None = None
    index: Any = None
    files: list[str] = field(default_factory=list)
    culprits: list[Culprit] = field(default_factory=list)
    fields: list[FieldShapes] = field(default_factory=list)
    stack_source: str = ""
    reason: str = ""
    # The loader was built after an earlier loop had been cut short.
    after_cut: bool = False
    # Its workers came from our fork server, which had imported the script's libraries.
    by_fork_server: bool = False
    # The id of the trial whose run counts for this one too, as it would have been the same.
    same_run_as: str = ""


@dataclass
class FieldShapes(Value):
    """How one field looked in each sample of a batch that could not be collated."""

    path: str
    indexes: list[Any]
    looks: list[str]
    # The distinct types among them, where "None" is one; and whether the first is a mapping.
    types: list[str] = field(default_factory=list)
    has_keys: bool = False


@dataclass
class WorkerStarted(Record):
    trial: str
    worker: int


@dataclass
class WorkerFailed(Record):
    trial: str
    stage: Stage
    failure: Failure
    index: Any = None
    files: list[str] = field(default_factory=list)
    culprits: list[Culprit] = field(default_factory=list)
    fields: list[FieldShapes] = field(default_factory=list)


@dataclass
class Stalled(Record):
    """The runner tells the probe that a trial hangs, and where."""

    trial: str
    stage: Stage
    failure: Failure
    position: int
    files: list[str]
    stack_source: str

    def describe(self, result: TrialEnded) -> TrialEnded:
        result.outcome, result.stage, result.failure = "hang", self.stage, self.failure
        result.index = self.position if self.position >= 0 else None
        result.files, result.stack_source = self.files, self.stack_source
        return result


@dataclass
class Seen(Value):
    """A delivered sample: a digest of each field, and the level of its first array."""

    index: Any
    digests: list[int]
    level: float | None
    files: list[str]


@dataclass
class BatchLoaded(Record):
    trial: str
    worker: int
    count: int
    samples: list[Seen]
    load_seconds: float
    collate_seconds: float
    tensor_bytes: int
    tensors: int
    open_files: int
    cpu_seconds: float
    draws: list[Draws]
    # Of a worker's first batch, after collating: its content, and its fields' types and shapes.
    digest: int = 0
    form: int = 0

    @property
    def seconds(self) -> float:
        return self.load_seconds + self.collate_seconds


@dataclass
class Global(Value):
    """A module-level value that loading reads."""

    module: str
    name: str
    digest: int
    text: str
    place: Frame | None = None  # where loading reads it
    written: bool = False  # loading changes it, as it would a cache
    generator: bool = False
    # What it was in the process that spawned this rank, where the rank did not get that value.
    in_launcher: str = ""


@dataclass
class GlobalsRead(Record):
    trial: str
    worker: int
    values: list[Global]
