"""One pass over a dataset: count what the scanners send back, and outlive every one of them."""

from __future__ import annotations

import abc
import contextlib
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

from ...evidence.job import Gap
from ...evidence.scan import ScanEnded, ScanProgress
from .. import state
from .pool import Pool, Slot, Task
from .scanner import Assignment, Findings
from .second_look import SecondLook
from .tally import REMARKS, Fault, Tally

_PROGRESS_SECONDS = 0.2
_WIND_DOWN_SECONDS = 1.0


class Sweep(abc.ABC):
    """What is the same whether samples are asked for by key or come in turn."""

    def __init__(self, assignment: Assignment, total: int | None, drawn: set[Any] | None = None):
        """`total` is the number of samples before the options narrowed them."""
        self._job, self._facts, self._total = assignment, assignment.facts, total
        self._wanted = min(len(assignment.keys), state.plan.limit or sys.maxsize)
        self._pool = Pool(assignment, min(state.plan.cpus, self._wanted))
        self.tally = Tally()
        self._look = SecondLook(assignment, self.tally, drawn, self._each_alone)
        self._label_fields: set[str] = set()
        self._cut_short = ""
        self._started = self._reported_at = time.monotonic()
        self._deadline = (state.plan.deadline or float("inf")) - _WIND_DOWN_SECONDS

    @abc.abstractmethod
    def run(self) -> None: ...

    @abc.abstractmethod
    def _progress(self) -> tuple[int, int | None]:
        """How many samples are done, and of how many."""

    @abc.abstractmethod
    def _note_loaded(self, slot: Slot, found: Findings) -> None: ...

    @abc.abstractmethod
    def _note_lost(self, slot: Slot, fault: Fault, stage: str) -> None: ...

    def unusable(self) -> set[int]:
        faults = self.tally.faults.values()
        return self._look.unusable | {f.position for f in faults if f.kind not in REMARKS}

    def _ended(self, seconds: float, resumed: int = 0) -> ScanEnded:
        done = self.tally.count
        if state.plan.num_classes and not self._label_fields and done > resumed:
            why = "no field is the second of a pair, or is named like a label and holds integers"
            state.emit(Gap(f"the labels of {self._facts.name}", why))
        ended = ScanEnded(self._facts.key, done, self._total, seconds, self._pool.size)
        ended.cut_short, ended.resumed = self._cut_short, resumed
        ended.unlisted, ended.label_fields = dict(self.tally.unlisted), sorted(self._label_fields)
        return ended

    def _tick(self) -> bool:
        """Whether there is time left."""
        if time.monotonic() > self._reported_at + _PROGRESS_SECONDS:
            self._report_progress()
        return time.monotonic() < self._deadline

    def _report_progress(self) -> None:
        self._reported_at = time.monotonic()
        faults = len(self.tally.faults) + sum(self.tally.unlisted.values())
        state.emit(ScanProgress(self._facts.key, *self._progress(), faults))

    def _each_alone(self, tasks: list[Task]) -> Iterator[tuple[Slot, Task]]:
        waiting = iter(tasks)
        with contextlib.closing(self._pool.run(lambda: next(waiting, None), True)) as messages:
            for slot, message in messages:
                if message[0] != "tick":
                    yield slot, message
                elif not self._tick():
                    return

    def _pass(self, next_task: Callable[[], Task | None]) -> None:
        # A stream's scanner is one particular worker, and so serves one task only.
        with contextlib.closing(self._pool.run(next_task, self._facts.stream)) as messages:
            for slot, (what, *details) in messages:
                if what == "tick":
                    self._cut_short = self._cut_short if self._tick() else "time ran out"
                elif what == "fault":
                    self._note(*details)
                elif what == "lost" and details[1] not in ("sample", "collate"):
                    kind = details[0].kind
                    self._cut_short = f"a scanning process was lost between samples ({kind})"
                elif what == "lost":
                    self._note_lost(slot, *details)
                elif what == "broken":
                    failure = details[0]
                    self._cut_short = failure.ours or (
                        f"a worker could not start: {failure.headline}"
                    )
                else:
                    self._count(slot, *details)
                if self._cut_short:
                    return

    def _count(self, slot: Slot, found: Findings) -> None:
        self.tally.unlisted.update(found.unlisted)
        for signature, positions in found.forms.items():
            self.tally.census.add(signature, positions)
        self._label_fields |= found.label_fields
        self._note_loaded(slot, found)

    def _note(self, fault: Fault) -> None:
        if self.tally.add(fault):
            state.emit(self._look.record(fault))
