"""Leave one batch of good samples to a real worker, as the job has configured it."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import chain, islice
from typing import Any

from ...evidence.loaders import Trial
from ..core.process import process
from ..introspect import values
from ..loaders import matrix
from ..loaders.tracked_loader import TrackedLoader
from .assignment import Assignment
from .selection import Selection
from .sweep import Sweep


def try_meanwhile(tracked: TrackedLoader, selection: Selection, sweep: Sweep) -> None:
    """A forked worker that only stacks runs none of the job's code in this process."""
    facts = selection.job.facts
    is_harmless = facts.workers and facts.method == "fork" and facts.default_collate
    if is_harmless and selection.drawn is None and tracked.key not in process.plan.working_loaders:
        plan_trial(tracked, selection, sweep, feeds_job=True)
        with process.in_scan(""):
            matrix.run_as_configured(tracked)


def plan_trial(
    tracked: TrackedLoader, selection: Selection, sweep: Sweep | None, feeds_job: bool
) -> None:
    """`feeds_job` if the script is yet to go on with that batch."""
    facts, keys = selection.job.facts, selection.job.keys
    bad = sweep.unusable() if sweep else set()
    sizes = [p for p in sweep.results.shapes.first_of_each_size() if p not in bad] if sweep else []
    if selection.drawn is not None:
        _leave_out(tracked, [values.plain_index(keys[position]) for position in bad])
    elif not facts.stream:
        _make_batch(tracked, selection.job, sweep, bad, sizes[:2])
    has_work = not bad if facts.stream else bool(tracked.index_batches)
    if tracked.key in process.plan.working_loaders and not (feeds_job or (sweep and sweep.doubted)):
        has_work &= len(sizes) > 1 and (facts.batch_size or 1) > 1
    if has_work and not facts.is_idle and not (facts.assumed and facts.default_collate):
        workers = min(facts.workers, 1)
        method = facts.method if workers else None
        cell = Trial(tracked.key, process.rank, method, workers, as_configured=True)
        facts.trials.append(cell)
        tracked.waiting.append(cell)


def _make_batch(
    tracked: TrackedLoader, job: Assignment, sweep: Sweep | None, bad: set[int], sizes: list[int]
) -> None:
    facts, keys = job.facts, job.keys
    size = (facts.batch_size or 1) if tracked.loader._auto_collation else 1
    scanned = (sweep.results.done() if sweep else []) or [(0, len(keys))]
    positions: Iterable[int] = islice(
        chain.from_iterable(range(*pair) for pair in scanned), 100_000
    )
    # If sizes vary so much that none is odd, put two sizes into one batch, as the job will.
    if len(sizes) == 2:
        start = sizes[1] // size * size
        positions = chain(
            sizes if facts.shuffled else range(start, min(start + size, len(keys))), positions
        )
    if sweep and (doubted := sweep.doubted):
        positions = chain(doubted, (p for p in positions if p not in doubted))
    is_known = not (sweep and sweep.results.unlisted.get("error"))
    usable = (position for position in positions if is_known and position not in bad)
    good = [keys[position] for position in islice(usable, size)]
    batches = [good] if good and (len(good) == size or not facts.drop_last) else []
    tracked.index_batches = batches if tracked.loader._auto_collation else good
    tracked.epoch_length = facts.epoch_batches
    tracked.is_whole_epoch = len(batches) == facts.epoch_batches


def _leave_out(tracked: TrackedLoader, bad: list[Any]) -> None:
    assert tracked.index_batches is not None
    names = set(map(ascii, bad))

    def is_good(key: Any) -> bool:
        return ascii(values.plain_index(key)) not in names

    batches = tracked.index_batches
    if tracked.loader._auto_collation:
        good = [kept for batch in batches if (kept := list(filter(is_good, batch)))]
    else:
        good = list(filter(is_good, batches))
    tracked.is_whole_epoch &= not bad and len(good) == len(batches) <= 1
    tracked.index_batches = good[:1]
