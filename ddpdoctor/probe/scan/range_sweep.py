"""Sweep a dataset that has keys: hand out ranges of them, here or on several nodes."""

from __future__ import annotations

import itertools
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from ...evidence.scan import ScanEnded
from ..core.process import process
from . import saved
from .assignment import Assignment, Findings
from .cluster import Cluster
from .drawing import Drawing
from .pool import Slot, Task
from .results import Fault, ScanResults
from .sweep import Sweep

_CHUNK_SECONDS, _CHUNK_SECONDS_OF_A_LOOK, _MAX_CHUNK = 1.0, 0.5, 50_000
# With no sample loaded, this many hangs mean that it is not about the samples.
_HOPELESS_HANGS = 6
_HISTORY, _HISTORIES = 20_000, 50
Meanwhile = Callable[[Sweep], None]


class RangeSweep(Sweep):
    def __init__(
        self,
        assignment: Assignment,
        name: str,
        total: int,
        drawn: set[Any] | None,
        meanwhile: Meanwhile | None = None,
    ):
        """Its progress is saved under `name`.

        `meanwhile` is called while the scanners work, if it becomes clear what a good batch is.
        """
        super().__init__(assignment, total, drawn)
        self._name, self._meanwhile = name, meanwhile
        self._saver = saved.Saver(name, assignment, self._to_save)
        self._cluster: Cluster | None = None
        self._ranges: deque[tuple[int, int, bool]] = deque()
        self._chunk = 1
        self._histories: dict[int, list[int]] = {}
        self._fatal_batches: list[Fault] = []
        self._hangs = 0
        self._drawing = Drawing(self.facts.name)

    def run(self) -> None:
        if (stored := self._saver.stored()) is not None:
            self._absorb(stored)
        resumed = self.results.count
        self._report_progress()
        if process.plan.launch and self._is_the_scan:
            self._scan_everywhere()
        else:
            self._scan_rest()
        self._blame_fatal_batches()
        self._report_progress()
        seconds = time.monotonic() - self._started
        self._saver.save(now=True)
        if self._is_the_scan and (self._cluster is None or self._cluster.is_first):
            self._draw_more()
            self._recheck.at_faults(self._histories)
            self._recheck.at_mixed_files()
            self._recheck.at_oddities()
        ended = self._ended(seconds, resumed)
        ended.cut_short = ended.cut_short or self._why_narrowed()
        if self._cluster is not None:
            ended.nodes, ended.lost_nodes = self._cluster.nodes, self._cluster.lost
        self._conclude(ended)

    def _draw_more(self) -> None:
        is_partial = self._why_narrowed() not in ("", ScanEnded.OTHER_SHARDS)
        if self._cut_short or is_partial or not self.facts.framework:
            return
        faults = self._drawing.go_on(self._pool, self.results, self._tick)
        for fault in faults:
            self._note(fault)
        self._saver.save(now=bool(faults))

    def _to_save(self) -> dict[str, Any]:
        """With what the other nodes have published, until that has been gathered."""
        if self._cluster is None or self._cluster.has_gathered:
            return self.results.to_json()
        merged = ScanResults()
        for stored in (self.results.to_json(), *self._cluster.tallies()):
            merged.absorb(stored)
        return merged.to_json()

    def _why_narrowed(self) -> str:
        if self.results.count >= (self._total or 0):
            return ""
        if self.results.count < len(self._job.keys):
            return "--limit was reached"
        return (
            f"--sample {process.plan.sample:g}" if process.plan.sample else ScanEnded.OTHER_SHARDS
        )

    def _scan_rest(self) -> None:
        self._ranges.extend((*pair, False) for pair in self.results.left(self._wanted))
        self._pass(lambda: self._next_range(list))

    def _scan_everywhere(self) -> None:
        assert process.plan.launch is not None
        scan = f"{self._name} {sorted(self._saver.identity.items())} {self._wanted}"
        self._cluster = cluster = Cluster(process.plan.launch, scan, self._wanted, self.results)
        self._pass(lambda: self._next_range(cluster.take))
        if not cluster.is_first:
            cluster.publish(is_last=True)
            return
        for stored in cluster.gather(self._tick):
            self._absorb(stored)
        if not self._cut_short:
            self._scan_rest()

    def _progress(self) -> tuple[int, int | None]:
        elsewhere = self._cluster.done_elsewhere if self._cluster else 0
        return self.results.count + elsewhere, self._wanted

    def _tick(self) -> bool:
        if self._cluster is not None:
            self._cluster.tick()
        self._saver.save()
        if self._meanwhile and self._cluster is None and self._is_all_alike():
            meanwhile, self._meanwhile = self._meanwhile, None
            meanwhile(self)
        return super()._tick()

    def _is_all_alike(self) -> bool:
        is_sound = not (self.results.faults or self.results.unlisted)
        return is_sound and self.results.shapes.is_settled(self._wanted)

    def _next_range(self, take_more: Callable[[], list[tuple[int, int]]]) -> Task | None:
        while self._ranges or self._refill(take_more):
            start, stop, singly = self._ranges.popleft()
            # Small ranges at the end keep all scanners busy; a whole batch keeps collating real.
            size = min(self._chunk, (self._wanted - self.results.count) // (2 * self._pool.size))
            size = max(size, 1 if self.facts.default_collate else self._job.batch_size)
            end = min(stop, start + size)
            if end < stop:
                self._ranges.appendleft((end, stop, singly))
            if start < stop:
                return ("load_range", start, end, self.results.full_topics(), singly)
        return None

    def _refill(self, take_more: Callable[[], list[tuple[int, int]]]) -> bool:
        blocks = take_more()
        self._ranges.extend((*block, False) for block in blocks)
        return bool(blocks)

    def _note_loaded(self, slot: Slot, found: Findings) -> None:
        self.results.mark_done(found.start, found.stop)
        self._saver.note_folders(found.folders)
        self._drawing.note_loaded(found)
        slot.history = [*slot.history[-100:], range(found.start, found.stop)]
        rate = (found.stop - found.start) / max(time.monotonic() - slot.given_at, 1e-6)
        seconds = _CHUNK_SECONDS_OF_A_LOOK if self._job.purpose == "look" else _CHUNK_SECONDS
        self._chunk = max(1, min(int(rate * seconds), self._chunk * 4, _MAX_CHUNK))

    def _note_lost(self, slot: Slot, fault: Fault, stage: str) -> None:
        # The results for the samples before this one were lost with the scanner.
        position, (_, start, stop, _, singly) = fault.position, slot.task
        self._chunk = max(1, self._chunk // 2)
        if stage == "collate":
            end = min(stop, position + self._job.batch_size)
            self._ranges.extendleft(
                [(end, stop, False), (position, end, True), (start, position, False)]
            )
            self._fatal_batches += [fault] * (fault.kind == "crash")
            return
        self._ranges.extendleft([(position + 1, stop, singly), (start, position, singly)])
        self._note(fault)
        self.results.mark_done(position, position + 1)
        if fault.kind == "crash" and len(self._histories) < _HISTORIES:
            earlier = itertools.chain(*slot.history, range(start, position))
            self._histories[position] = list(deque(earlier, _HISTORY))
        self._hangs += fault.kind == "hang"
        if self._hangs >= _HOPELESS_HANGS and self._hangs == self.results.count < self._wanted:
            self._cut_short = "every sample that was tried hangs"

    def _blame_fatal_batches(self) -> None:
        """Where a batch crashed and none of its samples did alone, name its first sample."""
        for fault in self._fatal_batches:
            batch = range(fault.position, fault.position + self._job.batch_size)
            if not any((position, "crash") in self.results.faults for position in batch):
                self._note(fault)
