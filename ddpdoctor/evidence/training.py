"""Records of how a rehearsed job learns: its losses, gradients, parameters, modes and schedules."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal

from .base import Frame, ScriptRecord, Value

NonFinite = Literal["NaN", "Inf"]
# Why parameters are in no optimizer. "kept" ones look as if they were meant to stay as they are.
LeftOut = Literal["thawed", "added", "forgotten", "kept"]
Standstill = Literal["no-step", "skipped", "no-gradient", "zero-rate", "no-effect"]


@dataclass
class Count(Value):
    """One of the job's counters."""

    name: str
    value: int
    stride: int
    # Such a one may count for this process only.
    is_hand_kept: bool = False
    # It numbers the batches of a pass, also of one that a loader takes up in the middle.
    is_over_loader: bool = False


@dataclass
class Taken(Value):
    """The latest batch that the job took from a loader: the `number`th of its pass."""

    loader: str
    number: int
    length: int | None
    # Of its indexes; or of its content, if it is a stream's.
    digest: int
    # All that the job has taken from that loader.
    total: int


@dataclass
class Backward(ScriptRecord):
    """A backward pass, after so many steps, and what led to it."""

    steps: int
    place: Frame | None
    # Before scaling. None where it is made up, no single number, or not finite.
    loss: float | None = None
    is_finite: bool = True
    # A digest of the models' inputs, or 0 where none could be read; and how many rows they had.
    fed: int = 0
    samples: int = 0
    batch: Taken | None = None
    # Without a loader: a digest of the random generators, and whether the job drew its input.
    generators: int = 0
    has_drawn: bool = False
    counts: dict[str, Count] = field(default_factory=dict)
    begins_epoch: bool = False
    # A loop that trains has been cut short, or a counter moved on, before it.
    after_cut: bool = False
    after_jump: bool = False
    # A gradient scaler's factor, and its steps without an overflow.
    scaler: tuple[float, int] | None = None


@dataclass
class MadeBy(Value):
    """The operation at which a NaN or an Inf first showed."""

    value: NonFinite
    operation: str
    place: Frame | None
    steps: int
    # "data" and "weight": it was in such an input already, and no operation was seen to make it.
    how: Literal["forward", "backward", "data", "weight"]
    dtype: str
    # Where the Inf came from that this operation turned into NaN.
    out_of: MadeBy | None = None
    loader: str = ""
    indexes: list[Any] = field(default_factory=list)


@dataclass
class LossNotFinite(ScriptRecord):
    """The first loss of this rank that is not."""

    value: NonFinite
    steps: int
    place: Frame | None
    made_by: MadeBy | None
    loader: str
    indexes: list[Any]


@dataclass
class SteppedOnNonFinite(ScriptRecord):
    """An optimizer applied such a loss's gradients. `weight` is one that is then not finite."""

    weight: str


@dataclass
class StaleGradients(ScriptRecord):
    """Of an optimizer's steps so far, `wrong` had this fault. A later record replaces it."""

    optimizer: int
    kind: Literal["carried", "cleared"]
    names: list[str]
    wrong: int
    steps: int
    place: Frame | None
    backward_place: Frame | None
    # The job's name for the optimizer at that line, if it has one.
    variable: str
    # The loss of another optimizer's step adds to them too, as in a GAN.
    has_others_gradients: bool = False


@dataclass
class Untrained(ScriptRecord):
    """Parameters that get gradients and never change, by reason. A later record replaces it."""

    names: dict[LeftOut, list[str]]
    # What an optimizer holds, and the model no longer has under these names.
    orphans: list[str]
    # Where the latest optimizer was built.
    place: Frame | None


@dataclass
class StoodStill(ScriptRecord):
    """The script has ended, and nothing that its optimizers hold has changed."""

    why: Standstill
    count: int
    place: Frame | None


@dataclass
class LeftInEvalMode(ScriptRecord):
    """After a validation, steps were made with these layers in eval mode."""

    layers: list[str]
    # The call of `eval()`, and the user's lines that lead to the training's forward pass.
    place: Frame | None
    training: list[Frame]
    had_trained: bool
    # No layer of the model was in eval mode before, so `train()` puts all back as it was.
    was_all_training: bool
    # The last line of the function with `eval()` at which the validation ran the model; 0 if
    # it ran the model from elsewhere too.
    validates_to: int = 0


@dataclass
class SchedulerRunsOut(ScriptRecord):
    """A copy of the scheduler raised at this call, of the `calls` that the real job would make."""

    scheduler: str
    call: int
    calls: int
    is_certain: bool
    error: str
    place: Frame | None
    built_at: Frame | None


@dataclass
class EpochTried(ScriptRecord):
    """A loader's order repeated, so its sampler or stream was given other epochs in a fork."""

    loader: str
    # The way from the loader to what has `set_epoch`.
    path: str
    changes_order: bool
    # The user's own class takes the epoch, and its order looks shuffled.
    seems_meant_to: bool


def line_beside(place: Frame | None, stack: list[Frame]) -> int:
    """At which a stack is in the function of this place; 0 if it is not in it."""
    where = place and (place.file, place.function)
    return next((frame.line for frame in stack if (frame.file, frame.function) == where), 0)
