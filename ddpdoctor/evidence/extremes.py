"""Records of the limits that a model sets its data, and of the batches that were tried on it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from .base import Failure, Frame, Record, Value
from .scan import Sample

# "masked": all of a sample's labels are the one that the loss ignores.
Side = Literal["above", "below", "masked"]
Extreme = Literal["first", "suspect", "longest", "shortest", "form", "last"]


@dataclass
class Limit(Value):
    """What a layer takes in one field of a batch: indexes, class numbers, or a length."""

    kind: Literal["index", "class", "length"]
    # As in "[1]" or "['labels']". "[*]" stands for each sample's item.
    path: str
    layer: str
    place: Frame | None
    # The layer's rows, classes or positions; and what that allows in the field, ends included.
    size: int
    low: int | None
    high: int
    # Whatever is in the field reaches the layer. If not, the job changes or picks some of it.
    is_exact: bool = True
    ignore_index: int | None = None
    # Others outside the range that the job was seen to take out on the way.
    tolerated: list[int] = field(default_factory=list)
    axis: int = 0
    column: int | None = None

    @property
    def field_name(self) -> str:
        return f"batch{self.path}" + ("" if self.column is None else f"[:, {self.column}]")

    @property
    def identity(self) -> str:
        return f"{self.kind} {self.field_name} {self.axis} {self.low} {self.high}"

    def detail(self, side: Side) -> str:
        """That of the faults which break it on this side."""
        return f"{side} {self.identity}"


@dataclass
class Learnt(Record):
    """A loader's samples are held to these."""

    loader: str
    limits: list[Limit]
    # The loader whose batch showed them, if this one has not fed the model yet.
    borrowed_from: str = ""


@dataclass
class ScanPostponed(Record):
    """Until the first training step has shown the limits."""

    loader: str


@dataclass
class DealingBegan(Record):
    """The scan is over, and the script goes on only so that batches can be tried on its model."""

    batches: int


@dataclass
class DealingEnded(Record):
    # No rank can go on without this one.
    has_stopped: bool
    untried: int


@dataclass
class Dealt(Record):
    """The job's loop is given this batch, for the sake of these samples in it."""

    loader: str
    number: int
    extreme: Extreme
    # As in "the longest in sample['tokens'], 495".
    text: str
    samples: list[Sample]
    # For a suspect: the `detail` of its fault.
    detail: str = ""
    # False for a last batch that the job's loop may never come to.
    is_certain: bool = True


@dataclass
class DealtEnded(Record):
    """What became of the batch of this number. A rehearsal records only those that passed."""

    number: int
    outcome: Literal["passed", "failed", "not-finite"]
    failure: Failure | None = None
