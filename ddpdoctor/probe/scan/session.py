"""Scan a loader's dataset once, then get one good batch so that the script can go on."""

from __future__ import annotations

import sys
import zlib
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import chain, islice
from typing import Any

from ...evidence.job import NotExamined
from ...evidence.loaders import Loader, Trial
from ...evidence.scan import ScanEnded
from ..core.process import process
from ..introspect import values
from ..loaders import capture, inventory, sampling, trial
from ..loaders.tracked_loader import TrackedLoader
from . import handlers, selection
from .range_sweep import RangeSweep
from .scanner import Assignment
from .stream_sweep import StreamSweep
from .sweep import Sweep

# By dataset and keys: the loader that it was scanned through, and that scan.
_scanned: dict[tuple[int, int], tuple[TrackedLoader, Sweep]] = {}
_names: Counter[str] = Counter()


def begin(tracked: TrackedLoader, facts: Loader) -> None:
    process.emit(facts)
    process.emit(inventory.take(tracked))
    is_stock = not facts.stream and selection.takes_every_index(tracked, facts)
    keys: Sequence[Any] = range(sys.maxsize if facts.stream else facts.length or 0)
    asked_for = None
    if not is_stock and not facts.stream:
        drawn = sampling.walk(tracked, facts, to_its_end=True)
        if drawn is None:
            return
        keys, asked_for = selection.from_sampler(tracked, facts, drawn)
        if not isinstance(keys, range) and len(drawn) != tracked.epoch_length:
            why = f"its sampler has no end; the first {len(keys):,} were taken"
            process.emit(NotExamined(f"further keys of {facts.name}", why, blocking=True))
    total = facts.length if facts.stream else len(keys)
    keys = keys if facts.stream else selection.narrow(keys)
    sweep = _scan_once(
        tracked, Assignment(tracked.loader, facts, keys, is_stock or facts.stream), total, asked_for
    )
    bad = sweep.unusable() if sweep else set()
    if is_stock:
        _make_batch(tracked, facts, keys, sweep, bad)
    elif not facts.stream:
        _leave_out(tracked, [values.plain_index(keys[position]) for position in bad])
    has_work = not bad if facts.stream else bool(tracked.index_batches)
    if has_work and not facts.is_idle and not (facts.assumed and facts.default_collate):
        workers = min(facts.workers, 1)
        cell = Trial(
            tracked.key,
            process.rank,
            facts.method if workers else None,
            workers,
            as_configured=True,
        )
        facts.trials.append(cell)
        tracked.waiting.append(cell)


def _scan_once(
    tracked: TrackedLoader, job: Assignment, total: int | None, asked_for: Any
) -> Sweep | None:
    dataset, facts, plan = tracked.loader.dataset, job.facts, process.plan
    some_keys = [job.keys[n] for n in range(0, len(job.keys), len(job.keys) // 1000 + 1)]
    keys_digest = zlib.crc32(ascii([len(job.keys), some_keys]).encode())
    identity = (id(dataset), keys_digest)
    if identity in _scanned:
        earlier, sweep = _scanned[identity]
        process.emit(ScanEnded(facts.key, 0, 0, 0.0, 0, same_as=earlier.name))
        return sweep
    if f"scan-{facts.key}" in plan.settled:
        return None  # by an earlier attempt
    if facts.stream and plan.launch and plan.launch.rank:  # the first node takes it whole
        process.emit(ScanEnded(facts.key, 0, total, 0.0, 0, ScanEnded.OTHER_SHARDS))
        return None
    # Ranks that hold the same data share one scan. A stream may ask for its rank at any time.
    content = process.rank if facts.stream else values.digest(values.attributes(dataset) or dataset)
    if not process.claim(f"scan-{facts.key}-{keys_digest}-{content}"):
        process.emit(ScanEnded(facts.key, 0, 0, 0.0, 0, same_as=facts.name))
        return None
    # The name under which its progress is saved. Only ranks with data of their own get here twice.
    _names[facts.name] += 1
    name = facts.name + "'" * (_names[facts.name] - 1)
    name += "" if process.claim(f"first-scan-{facts.key}") else f" on rank {process.rank}"
    with process.in_scan(facts.key), trial.default_start_method_kept():
        sweep = (
            StreamSweep(job, total)
            if facts.stream
            else RangeSweep(job, name, total or 0, asked_for)
        )
        sweep.run()
    _scanned[identity] = (tracked, sweep)
    return sweep


def _make_batch(
    tracked: TrackedLoader, facts: Loader, keys: Sequence[Any], sweep: Sweep | None, bad: set[int]
) -> None:
    size = (facts.batch_size or 1) if tracked.loader._auto_collation else 1
    scanned = (sweep.results.done() if sweep else []) or [(0, len(keys))]
    positions: Iterable[int] = islice(
        chain.from_iterable(range(*pair) for pair in scanned), 100_000
    )
    # If sizes vary so much that none is odd, put two sizes into one batch, as the job will.
    sizes = (
        [p for p in sweep.results.shapes.first_of_each_size() if p not in bad][:2] if sweep else []
    )
    if len(sizes) == 2:
        start = sizes[1] // size * size
        positions = chain(
            sizes if facts.shuffled else range(start, min(start + size, len(keys))), positions
        )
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


def install() -> None:
    capture.EXAMINERS.add(begin)
    handlers.install()
