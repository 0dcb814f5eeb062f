"""Sweep a stream: whole in one process, or divided as the job's own workers divide it."""

from __future__ import annotations

import math
import random
import time
from typing import Any

from ...evidence.scan import ScanEnded
from ..core.process import process
from ..loaders.datasets import stored_worker_count
from . import saved
from .assignment import Assignment, Findings
from .pool import Slot, Task
from .results import Fault
from .streams import LIMIT_REACHED, NOT_THE_SAME
from .sweep import Sweep

# A stream that ends within this time is read by one process, which keeps its positions familiar.
_SHORT_SECONDS = 5.0
_UNBOUNDED_SECONDS = 120


class StreamSweep(Sweep):
    def __init__(self, assignment: Assignment, name: str, total: int | None) -> None:
        """Its progress is saved under `name`."""
        super().__init__(assignment, total)
        self._saver = saved.Saver(name, assignment, self._to_save)
        # By worker: how many samples it has loaded, where it can go on from, and why it has ended.
        self._loaded: dict[int, int] = {}
        self._bookmarks: dict[int, dict[str, Any]] = {}
        self._endings: dict[int, str] = {}
        # By worker: the samples from before a resume that did not have to be scanned again.
        self._resumed: dict[int, int] = {}
        # By worker, in a stream that goes round: the length and the content of a round.
        self._rounds: dict[int, tuple[int, int]] = {}
        # If it proves long, several workers read it again, and its faults get other positions.
        self._is_tentative = self._is_long = False

    def run(self) -> None:
        self._job.seed = random.SystemRandom().getrandbits(31)
        self._report_progress()
        stored = self._saver.stored()
        if stored is not None and "stream" in stored:
            self._resume(stored)
        else:
            self._read_from_start()
        self._report_progress()
        seconds = time.monotonic() - self._started
        self._saver.save(now=True)
        if self._is_the_scan:
            self._recheck.at_oddities()
        self._cut_short = self._cut_short or next(filter(None, self._endings.values()), "")
        if not self._cut_short and len(self._loaded) < self._job.stream_workers:
            self._cut_short = ScanEnded.OTHER_SHARDS
        ended = self._ended(seconds, sum(self._resumed.values()))
        if not self._cut_short:
            ended.repeats = sum(self._loaded[n] - length for n, (length, _) in self._rounds.items())
            if self._rounds.keys() == self._loaded.keys():
                ended.content = sum(content for _, content in self._rounds.values())
            ended.total = ended.done = ended.done - ended.repeats
        self._conclude(ended)

    def _read_from_start(self) -> None:
        plan, workers = process.plan, max(self.facts.workers, 1)
        # A dataset that holds the job's own count would give a lone worker only its share.
        must_divide = bool(plan.shard or stored_worker_count(self._job.loader))
        self._is_tentative = not must_divide and workers > 1 and plan.cpus > 1
        self._read(workers if must_divide else 1)
        if self._is_long:
            self.results.clear()
            for by_position in (self._loaded, self._bookmarks, self._endings, self.kept):
                by_position.clear()
            self._cut_short, self._is_tentative = "", False
            self._job.prints += "-divided" * bool(self._job.prints)
            self._read(workers)
        for fault in self.results.faults.values() if self._is_tentative else ():
            self._announce(fault)

    def _resume(self, stored: dict[str, Any]) -> None:
        stream = stored["stream"]
        self._job.seed, self._job.stream_workers = stream["seed"], stream["workers"]
        self._absorb(stored)
        for share in stream["shares"]:
            worker, ending = share["worker"], share["ending"]
            self._bookmarks[worker] = share["bookmark"]
            self._loaded[worker] = share["loaded"]
            if ending not in (None, LIMIT_REACHED, NOT_THE_SAME):
                self._endings[worker], self._resumed[worker] = ending, share["loaded"]
        self._read(stream["workers"])
        # Each way gets a new process, since a stream may keep its place in the dataset.
        while not self._cut_short and NOT_THE_SAME in self._endings.values():
            for worker in [n for n, ending in self._endings.items() if ending == NOT_THE_SAME]:
                del self._endings[worker], self._resumed[worker]
                mark = self._bookmarks[worker]
                self._bookmarks[worker] = {} if mark["state"] is None else {**mark, "state": None}
            self._read(stream["workers"])

    def _to_save(self) -> dict[str, Any]:
        shares = [
            {
                "worker": worker,
                "loaded": loaded,
                "ending": self._endings.get(worker),
                "bookmark": self._bookmarks.get(worker, {}),
            }
            for worker, loaded in self._loaded.items()
        ]
        stream = {"seed": self._job.seed, "workers": self._job.stream_workers, "shares": shares}
        return {**self.results.to_json(), "stream": stream}

    def _read(self, workers: int) -> None:
        shard, shards = process.plan.shard or (0, 1)
        self._job.stream_workers = workers
        self._loaded = {n: self._loaded.get(n, 0) for n in range(shard, workers, shards)}
        self.results.count = sum(self._loaded.values())
        self._pool.size = min(process.plan.cpus, len(self._loaded))
        limit = math.ceil(self._wanted / workers)
        tasks = (
            ("load_stream", worker, workers, limit, self._bookmarks.get(worker, {}))
            for worker in list(self._loaded)
            if worker not in self._endings
        )
        self._pass(lambda: next(tasks, None))

    def _tick(self) -> bool:
        if not self._is_tentative:
            self._saver.save()
        return super()._tick()

    def _progress(self) -> tuple[int, int | None]:
        return self.results.count, self._total

    def _note(self, fault: Fault) -> None:
        if self._is_tentative:
            self.results.add(fault)
        else:
            super()._note(fault)

    def _note_loaded(self, slot: Slot, found: Findings) -> None:
        worker = slot.task[1]
        self._advance(slot.task, found.stop)
        self._resumed.setdefault(worker, found.start if slot.task[4] else 0)
        self._bookmarks.update({worker: found.bookmark} if found.bookmark else {})
        self._saver.note_folders(found.folders)
        plan, seconds = process.plan, time.monotonic() - self._started
        is_unbounded = self._total is None and not plan.limit and not plan.deadline
        if found.ending is not None:
            self._endings[worker] = found.ending
            self._rounds.update({worker: found.round} if found.round else {})
        elif self._is_tentative and seconds > _SHORT_SECONDS:
            self._is_long, self._cut_short = True, "it is to be read again, by several workers"
        elif is_unbounded and seconds > _UNBOUNDED_SECONDS:
            self._cut_short = (
                "the stream has no length and may be endless; give --limit or --timeout"
            )

    def _note_lost(self, slot: Slot, fault: Fault, stage: str) -> None:
        self._note(fault)
        self._advance(slot.task, fault.position // self._job.stream_workers + 1)
        self._endings[slot.task[1]] = "the stream cannot go on past its fault"

    def _advance(self, task: Task, loaded: int) -> None:
        self._loaded[task[1]] = loaded
        self.results.count = sum(self._loaded.values())
