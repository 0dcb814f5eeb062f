"""Records about a job at its full size: shape-only runs, device memory and checkpoints."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from .base import Frame, Record, ScriptRecord, Value

Part = Literal["parameters", "gradients", "optimizer", "activations", "other"]
PARTS: tuple[Part, ...] = ("parameters", "gradients", "optimizer", "activations", "other")
# "other" is whatever runs no model, such as building and saving it.
Phase = Literal["training", "validation", "other"]
# How many turns to look ahead in a loop whose end is not known.
HORIZON = 10_000
# In a checkpoint of a shape-only run, this and 16 digits stand for so many bytes of a tensor.
STUB = b"ddpdoctor left out "


@dataclass
class TooLarge(ScriptRecord):
    """The model cannot be run with real values here."""

    why: str
    # It has turned shape-only by itself. Otherwise it waits to be started again.
    goes_on: bool


@dataclass
class ShapeOnly(ScriptRecord):
    """This process has begun to skip kernels."""

    why: str


@dataclass
class DeviceLimit(Record):
    """The memory of one device of the real job, and how that is known."""

    size: int
    source: str

    @property
    def is_given(self) -> bool:
        return self.source.startswith("--")


@dataclass
class MemoryPeak(ScriptRecord):
    """The most that a rank has held on its device in this phase. A higher one may follow."""

    phase: Phase
    # For each moment of the step or batch, the bytes of each of PARTS. One of them is the peak.
    course: list[list[int]]
    place: Frame | None
    # The shapes of the tensors that the model was called with.
    batch: list[list[int]]
    world_size: int
    is_sharded: bool = False
    # The share of the activations that is in float32.
    full_precision: float = 0.0
    # The class of layers whose checkpointing would free the most, and how much.
    repeated_layer: str = ""
    recomputable: int = 0
    has_gradients: bool = False
    # What the real job uses and the stand-in does not, and which may save memory.
    savers: list[str] = field(default_factory=list)

    @property
    def size(self) -> int:
        return max(map(sum, self.course))

    @property
    def parts(self) -> dict[str, int]:
        return dict(zip(PARTS, max(self.course, key=sum)))


def needs_the_same(one_run: list[Record], other_run: list[Record]) -> bool:
    """Whether a rank holds the same weights, and as many samples, in both."""
    steps = [
        max((r for r in run if isinstance(r, MemoryPeak) and r.phase == "training"),
            key=lambda peak: peak.size, default=None)
        for run in (one_run, other_run)
    ]  # fmt: skip
    one, other = steps
    if one is None or other is None:
        return False
    is_unsharded = not (one.is_sharded or other.is_sharded)
    is_same_batch = [shape[0] for shape in one.batch] == [shape[0] for shape in other.batch]
    return is_unsharded and (is_same_batch if one.batch else abs(one.size / other.size - 1) < 0.02)


@dataclass
class DeviceFilling(ScriptRecord):
    """A real device holds more with each turn of a loop. Only the stand-in can tell why."""

    place: Frame | None
    per_turn: int
    # If that goes on to the loop's real end.
    total: int


@dataclass
class MemoryKept(ScriptRecord):
    """A loop holds more on the device with each turn. A later record of it replaces this one."""

    loop: str
    # The line that keeps it, or else the loop; and the variable that holds it, if that is known.
    place: Frame | None
    holder: str
    per_turn: int
    # The peak in the last turn that was seen, and that turn's number.
    peak: int
    turns_seen: int
    # How many the real job makes before it lets go; None where that is not known.
    turns: int | None
    trains: bool
    # It went on for long enough to rule out a short window of recent values.
    is_confirmed: bool
    # Some line drops the holder's old entries, so it may be a longer window.
    is_trimmed: bool = False
    is_over_epochs: bool = False

    def peak_at(self, turn: int) -> int:
        return self.peak + self.per_turn * (turn - self.turns_seen)

    def turn_beyond(self, limit: int) -> int:
        return self.turns_seen + (limit - self.peak) // self.per_turn + 1


@dataclass
class CounterAtSave(Value):
    value: int
    # How many turns its loop has played, and how many it gets in all of the real job, if known.
    turn: int
    turns: int | None
    # Of the tests on it, such as `step % 500 == 0`, that hold now.
    periods: list[int] = field(default_factory=list)


@dataclass
class Saving(ScriptRecord):
    """A checkpoint is being written."""

    path: str
    # The work that the rank has done. The files of one checkpoint share it.
    moment: int
    # By their sites, the innermost loop's last.
    counters: dict[str, CounterAtSave] = field(default_factory=dict)
    # A trainer's settings say how many it keeps, if that is known.
    is_by_trainer: bool = False
    kept: int | None = None
    # The job has a line that deletes files, and may come to it later.
    may_delete: bool = False


@dataclass
class Checkpoints(ScriptRecord):
    """Those that the job keeps under one name, apart from its numbers."""

    name: str
    size: int
    count: int | None
    place: Frame | None
    # The file system that they go to, and its free space.
    disk: int
    free: int
    # The job may delete old ones later than the rehearsal got.
    may_be_fewer: bool = False
    # That is this machine's or container's own, and no volume that was mounted into it.
    is_root_disk: bool = False

    @property
    def total(self) -> int:
        return self.size * (self.count or 1)
