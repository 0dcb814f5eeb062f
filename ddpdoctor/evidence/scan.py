"""Records of a dataset scan."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal

from .base import Failure, Frame, Record, ScriptRecord, Value

FaultKind = Literal[
    "crash", "hang", "error", "collate", "memory", "nonfinite", "label", "warning", "swallowed",
    "limit",
]  # fmt: skip
# The `detail` of an error that is ours: a file in a folder was not decoded.
UNDECODED = "not decoded"
# And of a warning that a decoder would have refused the file, had it not been told otherwise.
HIDDEN_DAMAGE = "hidden damage"
Aspect = Literal["none", "type", "keys", "dtype", "rank", "size"]
# "absorbs": the batch looks like any other. "passes": no error, but the batch differs.
Collating = Literal["fails", "absorbs", "passes", "untried"]


@dataclass
class ScanProgress(Record):
    loader: str
    done: int
    total: int | None
    faults: int


@dataclass
class ScanEnded(Record):
    loader: str
    done: int
    total: int | None
    seconds: float
    processes: int
    cut_short: str = ""  # why, where not every sample was loaded
    unlisted: dict[str, int] = field(default_factory=dict)  # by topic: those with no record
    same_as: str = ""  # the loader through which this dataset was scanned instead
    resumed: int = 0
    nodes: int = 1
    lost_nodes: list[int] = field(default_factory=list)
    label_fields: list[str] = field(default_factory=list)
    repeats: int = 0  # loaded beside `done`, from a stream that goes round and round
    content: int = 0  # of such a stream: equal where the samples are, in whatever order

    # A code in `cut_short`, which programs compare and reports put into words.
    OTHER_SHARDS = "other-shards"


def distinct(scans: list[ScanEnded]) -> list[ScanEnded]:
    """One loader's own scans on all ranks, less those that gave what another rank's did."""
    return list({scan.content or id(scan): scan for scan in scans if not scan.same_as}.values())


@dataclass
class ScanSnapshot(Record):
    """The progress of the scan that is saved under `name` is in the file at `path`."""

    name: str
    path: str


@dataclass
class Sample(Value):
    index: Any
    files: list[str] = field(default_factory=list)
    # Behind Subset or ConcatDataset.
    inner_dataset: str = ""
    inner_index: Any = None
    # False where the loader's own sampler did not ask for it.
    drawn: bool = True
    # In a stream that was divided: the worker that yields it, and after how many others.
    worker: int | None = None
    worker_position: int | None = None
    # The loader's dataset is a Subset of the inner one, whose indexes may be drawn in every run.
    is_in_split: bool = False


@dataclass
class BadSample(Record):
    """A later record replaces an earlier one of the same sample and topic."""

    loader: str
    kind: FaultKind
    sample: Sample
    failure: Failure
    repeats: bool | None = None
    # An earlier sample without which the crash does not happen.
    after: Sample | None = None
    detail: str = ""
    # One of the files that it tried to open is not there.
    lacks_file: bool = False
    # Samples mix files at random, so its files are at fault in whichever sample draws them.
    blames_files: bool = False
    # It only happened to draw such a file, for which another sample stands.
    is_bystander: bool = False
    # It loads with other draws. Its files are those that it had drawn, and none is proved bad.
    suspects_files: bool = False

    @property
    def topic(self) -> str:
        return topic_of(self.kind, self.detail)


@dataclass
class IdleDataset(ScriptRecord):
    """A stream or an empty dataset that has no loader, and so was not scanned."""

    name: str
    # The script ran to its end, and never gave it one.
    is_unused: bool


@dataclass
class FailedInUse(Record):
    """The job was let go on training, and failed at this line."""

    place: Frame


def topic_of(kind: str, detail: str) -> str:
    """Faults are listed and counted by it, so that a common one cannot hide a rare one.

    `detail` tells apart the fields that are not finite, and the warnings.
    """
    return f"{kind}: {detail}" if detail else kind


@dataclass
class Oddity(Record):
    """Samples in which one field is unlike the rest, and what the collate function made of one."""

    loader: str
    path: str
    aspect: Aspect
    usual: str
    found: str
    count: int
    total: int
    samples: list[Sample]
    collate: Collating
    failure: Failure | None = None
