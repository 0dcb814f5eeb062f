"""After a scan: make up the batches that are worth trying on the model, as the job would."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Any

from ...evidence.extremes import Dealt
from ..core.process import process
from ..introspect import values
from ..loaders.datasets import samplers
from . import batches, extremes
from .extremes import Pick
from .results import Fault
from .selection import Selection
from .sweep import Sweep

_MOST_LIMITS, _SUSPECTS = 12, 4
# Ordinary samples are taken from among the first so many.
_FIRST = 10_000


@dataclass
class Trial:
    record: Dealt
    batch: Any
    # The loader in whose loop it is served.
    via: str = ""


def for_scan(selection: Selection, sweep: Sweep, via: str, has_met_loss: bool) -> list[Trial]:
    """Those that raise no error in the process come first, and the epoch's last batch last.

    They are served in the loop of the loader `via`. Where that is another one, only suspects are;
    and wrong labels only if this loader's labels have been seen to reach a loss.
    """
    job, bad = selection.job, sweep.unusable()
    is_own = via == job.facts.key
    suspects = [pick for pick in _suspects(sweep) if has_met_loss or " class " not in pick.detail]
    # A limit may prove to be none, and then its longest sample is as good as any.
    breaking = {f.position for f in sweep.results.faults.values() if f.kind == "limit"}
    named = {pick.positions[0] for pick in suspects}
    others = extremes.picks(job, sweep.results, (bad - breaking) | named) if is_own else []
    done = chain.from_iterable(range(*pair) for pair in sweep.results.done())
    known = sorted(sweep.kept) if job.facts.stream else islice(done, _FIRST)
    picked = {position for pick in others for position in pick.positions}
    ordinary = [p for p in known if p not in bad and p not in picked][: job.batch_size]
    made = [
        _make(selection, sweep, pick, _around(pick, selection, sweep, ordinary, bad))
        for pick in (*suspects, *others)
    ]
    if is_own and 0 < (size := _size_of_last_batch(selection, sweep)) <= len(ordinary):
        last = Pick("last", f"the epoch's last batch, of {size:,}", [])
        made.append(_make(selection, sweep, last, [job.keys[p] for p in ordinary[:size]]))
    return [replace(trial, via=via) for trial in made if trial]


def _suspects(sweep: Sweep) -> Iterator[Pick]:
    """Of each limit, a few from the least beyond it to the most. The job may cope with some."""
    by_detail: dict[str, list[Fault]] = {}
    for fault in sweep.results.faults.values():
        if fault.kind == "limit" and (not sweep.kept or fault.position in sweep.kept):
            by_detail.setdefault(fault.detail, []).append(fault)
    for detail in sorted(by_detail, key=lambda d: " length " in d)[:_MOST_LIMITS]:
        faults = sorted(by_detail[detail], key=lambda f: (abs(int(f.failure.message)), f.position))
        positions = [f.position for f in faults if sweep.sample_at(f.position, []).drawn]
        # Only with labels that are all masked does it matter how many come together.
        if faults[0].failure.type == "masked":
            yield from [Pick("suspect", "a suspect", positions, len(faults), detail)] * bool(
                positions
            )
            continue
        spread = (n * (len(positions) - 1) // (_SUSPECTS - 1) for n in range(_SUSPECTS))
        for n in dict.fromkeys(spread) if positions else ():
            yield Pick("suspect", "a suspect", [positions[n]], 1, detail)


def _around(
    pick: Pick, selection: Selection, sweep: Sweep, ordinary: list[int], bad: set[int]
) -> list[Any]:
    """The keys of a batch that has the pick's first sample, and no bad one."""
    job, own = selection.job, pick.positions[0]
    size = job.batch_size if job.loader._auto_collation else 1
    if selection.drawn is not None:
        avoided = {ascii(values.plain_index(job.keys[position])) for position in bad - {own}}
        keys = selection.keys_with(own)
        return [k if ascii(values.plain_index(k)) not in avoided else job.keys[own] for k in keys]
    if job.facts.stream and own not in sweep.kept:
        return []
    if job.facts.stream or job.facts.shuffled or process.world_size > 1:
        together = _likely_together(pick.total, sweep.results.count, size)
        chosen = pick.positions[: 1 if job.facts.stream else together]
        positions = [*chosen, *(ordinary or chosen) * size][:size]
    else:
        start = min(own // size * size, max(len(job.keys) - size, 0))
        neighbours = range(start, min(start + size, len(job.keys)))
        positions = [p if p == own or p not in bad else [*ordinary, own][0] for p in neighbours]
    return [job.keys[position] for position in positions]


def _likely_together(count: int, total: int, size: int) -> int:
    """The most samples of a kind that one batch of a shuffled epoch can be expected to have."""
    if not 1 < count < total:
        return 1
    share, chance = count / total, 0.0
    for together in range(min(size, count), 1, -1):
        ways = math.lgamma(size + 1) - math.lgamma(together + 1) - math.lgamma(size - together + 1)
        rest = (size - together) * math.log1p(-share)
        chance += math.exp(ways + together * math.log(share) + rest)
        if chance * total / size >= 1:
            return together
    return 1


def _size_of_last_batch(selection: Selection, sweep: Sweep) -> int:
    """0 unless it is short. With ranks, only one gets it here, and so only a size of 1 counts."""
    job, facts = selection.job, selection.job.facts
    if facts.assumed or not job.loader._auto_collation:
        return 0
    if process.real_world_size > 1:
        is_padded = facts.sampler == "DistributedSampler" and job.mixes and not facts.drop_last
        rounded = (
            math.floor
            if values.attributes(samplers(job.loader)[-1]).get("drop_last")
            else math.ceil
        )
        share = rounded((facts.length or 0) / process.real_world_size)
        return int(is_padded and share % job.batch_size == 1 < job.batch_size)
    if selection.drawn is not None:
        is_whole = len(selection.drawn) == facts.epoch_batches
        last = len(selection.drawn[-1]) if is_whole and selection.drawn else 0
        return last if last < (facts.batch_size or 0) else 0
    if facts.stream:
        count = sweep.results.count if sweep.is_whole and facts.workers <= 1 else 0
    else:
        count = values.length_of(samplers(job.loader)[-1]) or 0
    is_dropped = any(values.attributes(s).get("drop_last") for s in samplers(job.loader)[:1])
    return 0 if is_dropped or count < job.batch_size else count % job.batch_size


def _make(selection: Selection, sweep: Sweep, pick: Pick, keys: list[Any]) -> Trial | None:
    job = selection.job
    if not keys or process.is_out_of_time():
        return None
    if job.facts.stream:
        made = batches.of_parcels(job, [sweep.kept[position] for position in keys])
    else:
        made = batches.of_keys(job, keys)
    if made is None:
        return None
    opened = dict(zip(map(ascii, values.plain_index(keys)), made.files))
    samples = [
        sweep.sample_at(position, opened[name])
        for position in pick.positions[: len(keys)]
        if (name := ascii(values.plain_index(job.keys[position]))) in opened
    ]
    return Trial(Dealt(job.facts.key, 0, pick.extreme, pick.text, samples, pick.detail), made.batch)
