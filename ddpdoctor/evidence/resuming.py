"""Records by which a job is resumed, and the resumed run is held against the unbroken one."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from .base import Record, ScriptRecord, Value
from .rehearsal import FileUse

CHECKPOINT = "{checkpoint}"
# A counter that the job keeps by hand is known from the third step on.
STEPS_COMPARED = 3


@dataclass
class ResumeOption(ScriptRecord):
    """A way in which the job may be told to resume; or, in a run that resumes, was told to.

    Its texts may hold `{checkpoint}`.
    """

    # Arguments of the script of this name, which go before its own if `at_front`.
    script: str = ""
    words: list[str] = field(default_factory=list)
    at_front: bool = False
    # Or a trainer's call, as people write it.
    call: str = ""
    # The launch line or a default gives it a value already.
    is_set: bool = False
    # The script's own call has that argument, though empty.
    is_passed: bool = False
    # It takes a checkpoint, and nothing says that this is to resume from.
    is_guess: bool = False


@dataclass
class SavedMidway(ScriptRecord):
    """The job has made a step since it saved. It waits while the runner keeps its files."""

    steps: int


@dataclass
class ResumedWith(ScriptRecord):
    """What the second run was given."""

    text: str
    # "option" and "guess" were found in the script. A "call" got an argument that it never has.
    how: Literal["plain", "given", "option", "guess", "call"]
    # The time at which its files were kept; None for those that the finished run left.
    kept_at: float | None
    # The script did not choose the file itself.
    names_file: bool = False


@dataclass
class Contents(ScriptRecord):
    """What the job saved. The path is empty where it went to memory first."""

    path: str
    keys: list[str]
    # The types that are no plain data, each with the first place in it that holds one.
    objects: dict[str, str]
    has_optimizer: bool = False
    # Of the whole numbers that stand directly under its keys.
    largest_number: int = 0


@dataclass
class Schedule(Value):
    """A learning-rate scheduler's count of steps, and the rates that it will give from here on."""

    name: str
    count: int
    count_at_save: int
    ahead: list[float]
    goes_by: Literal["count", "argument", "metric"] = "count"


@dataclass
class StateAtStep(ScriptRecord):
    """Before an optimizer's first step, and its first after a save: a few values of each tensor."""

    # Named after its first parameter.
    optimizer: str
    rates: list[float]
    # How many parameters it has a state for.
    stateful: int
    weights: dict[str, list[float]]
    moments: dict[str, list[float]]
    # Parameters that are in no optimizer, such as those of an average; and layers' counts.
    followers: dict[str, list[float]]
    schedules: list[Schedule]
    # A state dict has been loaded into some model.
    has_loaded: bool
    # Since the save, a loop has been cut short or its counter moved on.
    is_after_skip: bool = False


def first_read(records: list[Record], written: set[str]) -> FileUse | None:
    """Of one of the files that an earlier run has written."""
    uses = [record for record in records if isinstance(record, FileUse)]
    for position, use in enumerate(uses):
        is_new = any(earlier.is_write and earlier.path == use.path for earlier in uses[:position])
        if not use.is_write and not is_new and use.path in written:
            return use
    return None
