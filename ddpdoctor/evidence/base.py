"""The shape of a record, and its form on disk: one JSON object on each line."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from typing import Any, Literal

from .messages import abridged, telling_lines
from .messages import clipped as clipped

_TYPES: dict[str, type] = {}
_TAG = "@type"


class Value:
    """A dataclass that survives `encode` and `decode`."""

    def __init_subclass__(cls) -> None:
        _TYPES[cls.__name__] = cls


@dataclass
class Record(Value):
    """One observation. The writer fills in where and when it was made."""

    pid: int = field(default=0, init=False)
    rank: int = field(default=0, init=False)
    attempt: int = field(default=0, init=False)
    time: float = field(default=0.0, init=False)
    # How many of a shell script's training programs had ended when its process began.
    script_stage: int = field(default=0, init=False)


@dataclass
class ScriptRecord(Record):
    """About one run of the script as a whole. When it is run again, the new run's replace it."""


@dataclass
class Frame(Value):
    file: str
    line: int
    function: str
    user: bool = False


# The ways in which a run differs from the real job, and so may fail where that would not.
Cause = Literal[
    "guard",  # a write was diverted or refused, or a command was not run
    "stand-in",  # the simulated accelerator
    "no-device",  # there is neither an accelerator nor a stand-in that can serve
    "world-size",  # fewer ranks than the real job has
    "replay",  # the job's loop was fed stored batches
    "shortening",  # its loops were left early
    "stopping",  # an earlier program of its shell script was stopped before it had trained
    "hidden-kernels",  # it was told that a library of GPU kernels is not installed
    "made-up-values",  # a shape-only run made the model's results up
    "needs-values",  # and the job tests those results
    "machine",  # this machine's memory, or a signal from outside the job
    "probe",  # a bug or a limit of ddpdoctor's
]
Basis = Literal["seen", "rerun", "guessed"]


@dataclass
class Attribution(Value):
    """Why a failure is ddpdoctor's doing and not the job's. Only people read `text`."""

    cause: Cause
    basis: Basis
    text: str


@dataclass
class Misplaced(Value):
    """The tensor that is not on the device of the others."""

    name: str
    look: str
    device: str
    # Where it was `how`: made, loaded, or delivered by a loader.
    origin: Frame | None
    how: str
    # A module holds it, but as neither parameter nor buffer.
    is_loose_attribute: bool = False


@dataclass
class Failure(Value):
    """An exception, signal or stall, with its stack from the outermost frame inwards."""

    type: str
    message: str
    frames: list[Frame] = field(default_factory=list)
    # None where the failure is the job's own.
    attribution: Attribution | None = None
    # The stand-in accelerator raised it, as the real device would have.
    simulated: bool = False
    misplaced: Misplaced | None = None

    @property
    def place(self) -> Frame | None:
        return innermost_user_frame(self.frames)

    @property
    def headline(self) -> str:
        first_line = next(iter(telling_lines(self.message)), "").strip()
        return f"{self.type}: {first_line}" if first_line else self.type

    @property
    def short_headline(self) -> str:
        return abridged(self.headline, 200)


def innermost_user_frame(frames: list[Frame]) -> Frame | None:
    return next((frame for frame in reversed(frames) if frame.user), None)


def encode(value: Value) -> bytes:
    text = json.dumps(value, default=lambda item: {_TAG: type(item).__name__, **vars(item)})
    return text.encode("ascii") + b"\n"


def decode(line: bytes) -> Any:
    return json.loads(line, object_hook=_revive)


def _revive(fields: dict[str, Any]) -> Any:
    if _TAG not in fields:
        return fields
    value: Any = object.__new__(_TYPES[fields.pop(_TAG)])
    vars(value).update(fields)
    return value
