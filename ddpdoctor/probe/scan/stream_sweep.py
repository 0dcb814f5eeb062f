"""Sweep a stream: whole in one process, or divided as the job's own workers divide it."""

from __future__ import annotations

import math
import time

from ...evidence.scan import ScanEnded
from ..core.process import process
from ..loaders.tracked_loader import stored_worker_count
from .pool import Slot, Task
from .results import Fault
from .scanner import Assignment, Findings
from .sweep import Sweep

# A stream that ends within this time is read by one process, which keeps its positions familiar.
_SHORT_SECONDS = 5.0
_UNBOUNDED_SECONDS = 120


class StreamSweep(Sweep):
    def __init__(self, assignment: Assignment, total: int | None) -> None:
        super().__init__(assignment, total)
        self._loaded: dict[int, int] = {}
        self._endings: list[str] = []
        # If it proves long, several workers read it again, and its faults get other positions.
        self._is_tentative = self._is_long = False

    def run(self) -> None:
        plan, workers = process.plan, max(self._facts.workers, 1)
        # A dataset that holds the job's own count would give a lone worker only its share.
        must_divide = bool(plan.shard or stored_worker_count(self._job.loader))
        self._is_tentative = not must_divide and workers > 1 and plan.cpus > 1
        self._report_progress()
        self._read(workers if must_divide else 1)
        if self._is_long:
            self.results.clear()
            self._cut_short, self._is_tentative = "", False
            self._read(workers)
        for fault in self.results.faults.values() if self._is_tentative else ():
            process.emit(self._recheck.record(fault))
        self._report_progress()
        seconds = time.monotonic() - self._started
        self._recheck.at_oddities()
        self._cut_short = self._cut_short or next(filter(None, self._endings), "")
        if not self._cut_short and len(self._loaded) < self._job.stream_workers:
            self._cut_short = ScanEnded.OTHER_SHARDS
        self._total = self._total if self._cut_short else self.results.count
        process.emit(self._ended(seconds))

    def _read(self, workers: int) -> None:
        shard, shards = process.plan.shard or (0, 1)
        self._job.stream_workers, self._endings = workers, []
        self._loaded = dict.fromkeys(range(shard, workers, shards), 0)
        self._pool.size = min(process.plan.cpus, len(self._loaded))
        limit = math.ceil(self._wanted / workers)
        tasks = iter([("load_stream", worker, workers, limit) for worker in self._loaded])
        self._pass(lambda: next(tasks, None))

    def _progress(self) -> tuple[int, int | None]:
        return self.results.count, self._total

    def _note(self, fault: Fault) -> None:
        if self._is_tentative:
            self.results.add(fault)
        else:
            super()._note(fault)

    def _note_loaded(self, slot: Slot, found: Findings) -> None:
        self._advance(slot.task, found.stop)
        plan, seconds = process.plan, time.monotonic() - self._started
        is_unbounded = self._total is None and not plan.limit and not plan.deadline
        if found.ending is not None:
            self._endings.append(found.ending)
        elif self._is_tentative and seconds > _SHORT_SECONDS:
            self._is_long, self._cut_short = True, "it is to be read again, by several workers"
        elif is_unbounded and seconds > _UNBOUNDED_SECONDS:
            self._cut_short = (
                "the stream has no length and may be endless; give --limit or --timeout"
            )

    def _note_lost(self, slot: Slot, fault: Fault, stage: str) -> None:
        self._note(fault)
        self._advance(slot.task, fault.position // self._job.stream_workers + 1)
        self._endings.append("the stream cannot go on past its fault")

    def _advance(self, task: Task, loaded: int) -> None:
        self._loaded[task[1]] = loaded
        self.results.count = sum(self._loaded.values())
