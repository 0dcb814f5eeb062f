"""Walk the real sampler once, so that every trial asks for the same samples."""

from __future__ import annotations

import copy
import sys
from typing import Any

from ...evidence.loaders import Loader, Trial, TrialEnded
from ...evidence.measures import Drawn
from ...protocol import heartbeat
from ..core import attribution
from ..core.process import process
from ..introspect import values
from ..introspect.values import length_of
from . import adapters, trial
from .datasets import innermost, leaf_datasets, samplers
from .tracked_loader import TrackedLoader

_MAX_INDEXES = 200_000
_SECONDS = 3.0
_MIN_BATCHES, _MAX_BATCHES, _WANTED_SAMPLES = 64, 256, 1024


def walk(tracked: TrackedLoader, facts: Loader, to_its_end: bool = False) -> list[Any] | None:
    """The batches of indexes that were drawn; None where the sampler failed."""
    if facts.stream:
        return []
    cell = Trial(tracked.key, process.rank, None, 0, "sampler", as_configured=True)
    if process.plan.settled.get(cell.id, "ok") != "ok":
        return None
    with trial.running(cell):
        try:
            batches, is_whole = _draw(
                tracked.loader, _most_for_scan(tracked, facts) if to_its_end else 0
            )
        except Exception as error:
            process.emit(
                TrialEnded(cell, "error", stage="sampler", failure=attribution.failure_of(error))
            )
            return None
        process.emit(TrialEnded(cell, "ok", len(batches), is_whole))
    tracked.epoch_length = len(batches) if is_whole else length_of(tracked.loader._index_sampler)
    wanted = min(max(_WANTED_SAMPLES // (facts.batch_size or 1), _MIN_BATCHES), _MAX_BATCHES)
    tracked.is_whole_epoch = is_whole and len(batches) <= wanted
    tracked.index_batches = batches[:wanted]
    tracked.drawn = batches if process.plan.command == "rehearse" else None
    if is_whole and not tracked.is_whole_epoch:
        # The last batch is short: load it before time runs out.
        tracked.index_batches.insert(2, batches[-1])
    return batches


def report_for_ranks(tracked: TrackedLoader, batches: list[Any]) -> None:
    """Record which samples this rank draws, so that the ranks' shares can be compared."""
    loader = tracked.loader
    flat = [key for batch in batches for key in batch] if loader._auto_collation else batches
    numbers = {id(leaf): n for n, leaf in enumerate(leaf_datasets(loader.dataset))}
    keys = []
    for key in map(values.plain_index, flat):
        leaf, index = innermost(loader.dataset, key)
        inner = index if isinstance(index, int) else values.quick_digest(index)
        keys.append(inner * len(numbers) + numbers.get(id(leaf), 0))
    settings = [values.attributes(sampler) for sampler in samplers(loader)]
    repeats = any(
        s.get("replacement") or s.get("num_repeats") or s.get("repetitions") for s in settings
    )
    repeats |= any(type(s).__name__.startswith(("RASampler", "Repeat")) for s in samplers(loader))
    process.emit(Drawn(tracked.key, keys, len(batches) == tracked.epoch_length, repeats))


def _most_for_scan(tracked: TrackedLoader, facts: Loader) -> int:
    """How many indexes to draw. A sampler with no length may be endless, so it gets a bound."""
    has_length = length_of(tracked.loader._index_sampler) is not None
    return sys.maxsize if has_length else max(2 * (facts.length or 0), _MAX_INDEXES)


def _draw(loader: Any, most: int) -> tuple[list[Any], bool]:
    batches, drawn = [], 0
    process.heartbeat().beat(heartbeat.SAMPLER)
    deadline = process.now() + _SECONDS
    for batch in loader._index_sampler if most else adapters.of(loader).first_draws(loader):
        is_iterator = hasattr(batch, "__next__")
        # Some samplers fill the same list again.
        batches.append(list(batch) if is_iterator else copy.copy(batch))
        drawn += (length_of(batches[-1]) or 1) if loader._auto_collation else 1
        is_late = process.now() > deadline and len(batches) > 2
        if is_late and most:
            process.heartbeat().beat(heartbeat.SAMPLER)
        if drawn > (most or _MAX_INDEXES) or (is_late and not most):
            return batches, False
    return batches, True
