"""What the cells of a matrix delivered, and whether two deliveries are the same samples."""

from __future__ import annotations

import math
import statistics
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from ddpdoctor.evidence.loaders import BatchLoaded, Seen, TrialEnded
from ddpdoctor.evidence.view import Evidence, LoaderView

from .common import grouped

_ENOUGH = 8
_MOSTLY = 0.9
# Two values count as one sample plus noise if they are closer than this many standard deviations.
# Unrelated samples are about 1.1 standard deviations apart on average.
_NOISE = 0.25


@dataclass
class Delivery:
    result: TrialEnded
    by_worker: dict[int, list[Seen]]
    count: int

    @property
    def samples(self) -> list[Seen]:
        return [seen for share in self.by_worker.values() for seen in share]

    @property
    def is_whole_epoch(self) -> bool:
        return self.result.exhausted

    @property
    def contents(self) -> Counter[int] | None:
        """How often each sample came, where every sample of the epoch is known."""
        is_known = self.is_whole_epoch and len(self.samples) == self.count
        return Counter(seen.digests[0] for seen in self.samples) if is_known else None


def delivery(evidence: Evidence, result: TrialEnded) -> Delivery:
    batches = evidence.during(result.trial, BatchLoaded)
    shares = grouped(sorted(batches, key=lambda batch: batch.worker), lambda batch: batch.worker)
    by_worker = {w: [seen for b in share for seen in b.samples] for w, share in shares.items()}
    return Delivery(result, by_worker, sum(batch.count for batch in batches))


def working_cells(view: LoaderView) -> list[TrialEnded]:
    """The first rank's cells that ran without failure, with the job's own cell first."""
    cells = [r for r in view.cells if r.outcome == "ok" and r.trial.rank == view.facts.rank]
    return sorted(cells, key=lambda result: not view.is_like_job(result.trial))


def own_cells(view: LoaderView) -> list[TrialEnded]:
    """For each rank, one cell that is configured like the job and ran without failure."""
    own = [r for r in view.cells if r.outcome == "ok" and view.is_like_job(r.trial)]
    return [results[0] for _, results in sorted(grouped(own, lambda r: r.trial.rank).items())]


def alone(evidence: Evidence, view: LoaderView) -> Delivery | None:
    """The fullest delivery with at most one worker. The other cells are compared with it."""
    cells = [result for result in working_cells(view) if result.trial.workers <= 1]
    found = [delivery(evidence, result) for result in cells]
    return max(found, key=lambda d: (d.is_whole_epoch, d.count), default=None)


def same_samples(first: list[Seen], second: list[Seen]) -> str:
    """A phrase that says how we know that two streams hold the same samples, or else ""."""
    if _is_same([s.digests[0] for s in first], [s.digests[0] for s in second]):
        return "their content is equal"
    if _is_same([tuple(s.files) for s in first], [tuple(s.files) for s in second], in_step=False):
        return "they were read from the same files"
    return ""


def similar_samples(first: list[Seen], second: list[Seen]) -> str:
    """Like `same_samples`, for augmented samples whose content is never equal.

    These signs are weak, so use them only where the epoch is also known to be too long.
    """
    fields = min((len(seen.digests) for seen in first + second), default=0)
    for field in range(1, fields):
        ours, theirs = (Counter(seen.digests[field] for seen in part) for part in (first, second))
        if len(ours) > 1 and ours == theirs:
            return f"field {field - 1} of the samples holds the same values"
    pairs = [(a.level, b.level) for a, b in zip(first, second, strict=False)]
    levels = [(a, b) for a, b in pairs if a is not None and b is not None]
    if len(levels) >= 2 * _ENOUGH and all(len(set(side)) > 1 for side in zip(*levels, strict=True)):
        is_alike = statistics.correlation(*zip(*levels, strict=True)) > _MOSTLY
        return "their values differ only by noise" if is_alike else ""
    return ""


def retraces(share: list[Seen], alone: list[Seen]) -> bool:
    """Whether a worker's samples match the unsplit stream's in order, apart from random noise."""
    pairs = [(a.level, b.level) for a, b in zip(share, alone, strict=False)]
    levels = [(a, b) for a, b in pairs if a is not None and b is not None and math.isfinite(a + b)]
    if len(levels) < 4 * _ENOUGH:
        return False
    distance = statistics.fmean(abs(a - b) for a, b in levels)
    return distance < _NOISE * statistics.pstdev(b for _, b in levels)


def _is_same(first: Sequence[Hashable], second: Sequence[Hashable], in_step: bool = True) -> bool:
    shorter = min(len(first), len(second))
    ours, theirs = set(first), set(second)
    is_varied = len(ours) >= _MOSTLY * len(first) and len(theirs) >= _MOSTLY * len(second)
    if is_varied and shorter >= _ENOUGH // 2:
        return len(ours & theirs) >= _MOSTLY * min(len(ours), len(theirs))
    # Where values repeat within a stream, overlap proves nothing. The order must be equal too.
    return in_step and len(ours) >= _ENOUGH and first[:shorter] == second[:shorter]
