"""One pass over a dataset: count what the scanners send back, and carry on when one dies."""

from __future__ import annotations

import abc
import contextlib
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

from ...evidence.base import Attribution
from ...evidence.job import NotExamined
from ...evidence.scan import Sample, ScanEnded, ScanProgress
from ...evidence.splits import Fingerprinted
from ..core.process import process
from . import classes
from .assignment import Assignment, Findings
from .pool import Pool, Slot, Task
from .recheck import Recheck
from .results import STILL_LOADS, Fault, ScanResults

_PROGRESS_SECONDS = 0.25
_LOOK_SECONDS = 3.0


class Sweep(abc.ABC):
    """What is the same whether samples are asked for by key or come in turn."""

    def __init__(self, assignment: Assignment, total: int | None, drawn: set[Any] | None = None):
        """`total` is the number of samples before the options narrowed them."""
        self._job, self.facts, self._total = assignment, assignment.facts, total
        self._wanted = min(len(assignment.keys), process.plan.limit or sys.maxsize)
        sharing = process.ranks_sharing if assignment.purpose == "look" else 1
        self._pool = Pool(assignment, min(max(process.plan.cpus // sharing, 1), self._wanted))
        self.results = ScanResults()
        self._recheck = Recheck(assignment, self.results, drawn, self._each_alone)
        self._label_fields: set[str] = set()
        self._cut_short = ""
        self._started = self._reported_at = time.monotonic()
        self._look_ends = process.now() + _LOOK_SECONDS
        self._has_small_samples = self._lacks_prints = False
        self.is_whole = False
        self.doubted: list[int] = []
        # Samples of a stream, packed, by position.
        self.kept: dict[int, bytes] = {}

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
        faults = self.results.faults.values()
        return self._recheck.unusable | {f.position for f in faults if f.kind not in STILL_LOADS}

    @property
    def repeated(self) -> list[Fault]:
        """The faults that came again when their samples were loaded alone."""
        return self._recheck.repeated

    def withdraw(self, faults: list[Fault], attribution: Attribution) -> None:
        """Their samples count as not examined, and the job's own loader gets to try one."""
        self.doubted.append(faults[0].position)
        for fault in faults:
            fault.failure.attribution = attribution
            self._announce(fault)
            self.results.unlisted.pop(fault.topic, None)
            del self.results.faults[fault.position, fault.topic]

    def sample_at(self, position: int, read: list[str]) -> Sample:
        return self._recheck.sample(position, read)

    @property
    def _is_the_scan(self) -> bool:
        return self._job.purpose == "scan"

    def _ended(self, seconds: float, resumed: int = 0) -> ScanEnded:
        ended = ScanEnded(self.facts.key, self.results.count, self._total, seconds, self._pool.size)
        ended.cut_short, ended.resumed = self._cut_short, resumed
        ended.unlisted, ended.label_fields = dict(self.results.unlisted), sorted(self._label_fields)
        return ended

    def _conclude(self, ended: ScanEnded) -> None:
        self.is_whole, job = not ended.cut_short, self._job
        if job.prints and ended.done:
            is_whole = not (self._lacks_prints or ended.resumed or ended.nodes > 1)
            is_whole &= not process.plan.shard
            facts = (job.prints, self._has_small_samples, job.mixes, is_whole)
            process.emit(Fingerprinted(self.facts.key, *facts))
            if found := classes.record(self.facts.key, job.loader.dataset, self.results.classes):
                process.emit(found)
        if not self._is_the_scan:
            return
        if process.plan.num_classes and not self._label_fields and ended.done > ended.resumed:
            why = "no field is the second of a pair, or is named like a label and holds integers"
            process.emit(NotExamined(f"the labels of {self.facts.name}", why))
        process.emit(ended)

    def _tick(self) -> bool:
        """Whether there is time left."""
        if time.monotonic() > self._reported_at + _PROGRESS_SECONDS:
            self._report_progress()
        is_over = self._job.purpose == "look" and process.now() > self._look_ends
        return not (is_over or process.is_out_of_time())

    def _report_progress(self) -> None:
        self._reported_at = time.monotonic()
        faults = len(self.results.faults) + sum(self.results.unlisted.values())
        if self._is_the_scan:
            process.emit(ScanProgress(self.facts.key, *self._progress(), faults))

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
        with contextlib.closing(self._pool.run(next_task, self.facts.stream)) as messages:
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
                    why = f"a worker could not start: {failure.headline}"
                    self._cut_short = failure.attribution.text if failure.attribution else why
                else:
                    self._count(slot, *details)
                if self._cut_short:
                    return

    def _count(self, slot: Slot, found: Findings) -> None:
        self.results.unlisted.update(found.unlisted)
        for signature, positions in found.forms.items():
            self.results.shapes.add(signature, positions)
        self._label_fields |= found.label_fields
        self.results.classes.add(found.classes)
        self.results.note_batches(found.smallest, found.largest)
        self._has_small_samples |= found.has_small_samples
        self._lacks_prints |= found.lacks_prints
        self.kept.update(found.kept)
        self._note_loaded(slot, found)

    def _note(self, fault: Fault) -> None:
        if self.results.add(fault):
            self._announce(fault)

    def _announce(self, fault: Fault) -> None:
        if self._is_the_scan or fault.kind == "limit":
            process.emit(self._recheck.record(fault))

    def _absorb(self, stored: dict[str, Any]) -> None:
        for fault in self.results.absorb(stored):
            self._announce(fault)
