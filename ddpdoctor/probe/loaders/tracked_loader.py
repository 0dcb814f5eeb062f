"""A loader under examination: its identity, and what its trials have shown so far."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ...evidence.base import Frame
from ...evidence.loaders import Loader, Outcome, Trial, TrialEnded
from ..core.process import process
from ..core.registry import Registry

ASSUMED = "_ddpdoctor_assumed"


class Rebuilder(NamedTuple):
    """A library that builds a loader of its own from the user's, with a sampler for the rank."""

    package: str
    # It shares the batches of that loader out among the ranks afterwards.
    splits_batches: bool = False


REBUILDERS: Registry[Rebuilder] = Registry()
# The ends of the paths of trainers' files, whose loops move each batch to the device.
TRAINERS: Registry[str] = Registry()


@dataclass(eq=False)
class TrackedLoader:
    key: str
    name: str
    place: Frame | None
    loader: Any
    after_cut: bool = False
    # Built while a spawned process imported the script, which may never use it.
    incidental: bool = False
    pid: int = field(default_factory=os.getpid)
    # The frame whose variable `name` is, until the loader has been stored there.
    holder: Any = None
    # No variable was seen to receive it, so `name` is made up.
    is_unnamed: bool = False
    # Its line has built several like it already.
    is_one_of_many: bool = False
    facts: Loader | None = None
    built_in_epoch: bool = False
    iterated: bool = False
    split_later: bool = False
    draws_randomness: bool = False
    is_costly: bool = False
    # Its scan waits for the first training step, and the job loads nothing until then.
    is_postponed: bool = False
    waiting: list[Trial] = field(default_factory=list)
    # The sampler's first batches, how many it has in all, and whether these are all of them.
    index_batches: list[Any] | None = None
    # In a rehearsal: all that were drawn.
    drawn: list[Any] | None = None
    epoch_length: int | None = None
    is_whole_epoch: bool = False
    seed: int = 0
    results: dict[str, TrialEnded] = field(default_factory=dict)
    # The ids of the trials in which workers had more to tell than their batches.
    eventful: set[str] = field(default_factory=set)
    # What a trial delivered, to feed the job's own loop.
    batches: list[Any] = field(default_factory=list)
    batches_are_epoch: bool = False

    def outcome_of(self, cell: Trial) -> Outcome | None:
        """In this attempt or an earlier one."""
        result = self.results.get(cell.id)
        return result.outcome if result else process.plan.settled.get(cell.id)
