"""File descriptors, projected from the trials and the shortened loops to the real job."""

from __future__ import annotations

import itertools
import re
import statistics
from collections.abc import Iterator

from ddpdoctor.evidence.base import Frame
from ddpdoctor.evidence.loaders import BatchLoaded, TrialEnded
from ddpdoctor.evidence.measures import Inventory
from ddpdoctor.evidence.rehearsal import Growth
from ddpdoctor.evidence.view import Evidence, LoaderView
from ddpdoctor.finding import Finding, Fix, check

from . import deliveries
from .common import batches_of, failing_with, message_text

_NO_DESCRIPTORS = re.compile(r"Too many open files|0 items of ancdata")
_DESCRIPTORS_PER_WORKER = 4
# A bounded cache of open files looks like a leak in a short trial. Few caches hold more than this
# many, so beyond it the leak is taken as certain.
_SURE_LEAK = 256
_COPY_IT = Fix(
    "A tensor from a worker holds a descriptor for as long as it is kept. Keep a copy instead, and "
    "close any file that the loop opens.",
    "kept.append(tensor.clone())",
)


def _leak(evidence: Evidence, view: LoaderView) -> tuple[float, int]:
    """Descriptors that a worker keeps for each sample, and how many it was seen to gain."""
    for result in [*deliveries.own_cells(view), *view.cells][:1]:
        batches = evidence.during(result.trial, BatchLoaded)
        mine = [batch for batch in batches if batch.worker == batches[0].worker]
        later = mine[len(mine) // 2 :]
        samples = sum(batch.count for batch in later[1:])
        is_steady = all(a.open_files < b.open_files for a, b in itertools.pairwise(later))
        if samples >= 8 and is_steady:
            # The median, as batches that are in flight hold a few too.
            rate = statistics.median(
                (b.open_files - a.open_files) / max(b.count, 1)
                for a, b in itertools.pairwise(later)
            )
            return rate, mine[-1].open_files - mine[0].open_files
    return 0, 0


def _lost_its_sender(result: TrialEnded) -> bool:
    """Whether the worker's connection broke, as it does when the worker has no descriptor left."""
    kind = result.failure.type if result.failure else ""
    return result.stage == "receive" and kind.startswith(("EOFError", "Connection", "BrokenPipe"))


def _of_loader(evidence: Evidence, view: LoaderView, stock: Inventory) -> Finding | None:
    facts, limit = view.facts, stock.open_file_limit
    failed = failing_with(evidence, view, _NO_DESCRIPTORS)
    tensors = max((batch.tensors for batch in batches_of(evidence, view)), default=0)
    tensors *= stock.shares_by_descriptor
    base = stock.open_files + facts.workers * _DESCRIPTORS_PER_WORKER
    # A worker holds two descriptors for each tensor that it has queued.
    queued = min(facts.prefetch, facts.epoch_batches or facts.prefetch)
    in_flight = base + 2 * queued * tensors if facts.workers else 0
    rate, gained = _leak(evidence, view)
    samples = (facts.length or 0) // (max(facts.workers, 1) * evidence.world_size)
    place: Frame | None = facts.place
    if rate * samples + base > limit or (failed and gained > limit // 4):
        is_sure, place = gained >= _SURE_LEAK, facts.dataset_place
        sums = f"{rate:.2g} kept for each sample x {samples:,} samples for each worker"
        fix = Fix("Close each file after reading it, or bound the cache of open ones.")
    elif in_flight > limit or (failed and tensors > 8):
        is_sure = in_flight > limit and not facts.assumed
        sums = (
            f"{tensors:,} tensors a batch x {queued} prefetched x 2 + {base} open = {in_flight:,}"
        )
        fix = Fix(
            "Each tensor of a batch takes a descriptor. Stack or pad them into a few in the "
            "collate function, or return NumPy arrays; or share by name.",
            'torch.multiprocessing.set_sharing_strategy("file_system")',
        )
    elif failed:
        is_sure, sums = False, f"more than the {stock.open_files} that the script has open"
        fix = Fix("Close the files that loading opens, or raise the limit with ulimit -n.")
    else:
        return None
    failure = failed[0].failure if failed else None
    failed += [result for result in evidence.open_failures(view) if _lost_its_sender(result)]
    is_sure = is_sure or any(view.is_like_job(result.trial) for result in failed)
    return Finding(
        "error" if is_sure else "warning",
        f"{view.name} runs out of file descriptors",
        (failure and failure.place) or place,
        fix,
        [("needs", sums), ("limit", f"{limit:,} (ulimit -n)")]
        + ([("error", message_text(failure))] if failure else []),
        {"limit": limit, "tensors_per_batch": tensors, "kept_per_sample": round(rate, 2)},
        loader=view.name,
        explains=[result.trial.id for result in failed],
    )


@check("fd-exhaustion")
def fd_exhaustion(evidence: Evidence) -> Iterator[Finding]:
    """The job needs more file descriptors than `ulimit -n` allows: for batches of many tensors,
    for files that loading leaves open, or for batches that the loop keeps."""
    for view in evidence.loaders:
        for stock in evidence.about(view, Inventory)[:1]:
            yield from filter(None, [_of_loader(evidence, view, stock)])
    kept = [growth for growth in evidence.of(Growth) if growth.resource == "descriptors"]
    crashes = [c for c in evidence.open_crashes() if _NO_DESCRIPTORS.search(c.failure.message)]
    for growth in kept:
        yield from _of_loop(growth, [crash.id for crash in crashes])
    for crash in crashes if not kept else ():
        details = [("error", message_text(crash.failure))]
        title = "the job runs out of file descriptors"
        yield Finding("error", title, crash.failure.place, _COPY_IT, details, explains=[crash.id])


def _of_loop(growth: Growth, crashes: list[str]) -> Iterator[Finding]:
    fatal_turn = growth.turns_seen + int((growth.limit - growth.now) / growth.per_turn)
    if growth.turns is not None and growth.turns < fatal_turn and not crashes:
        return
    is_sure = growth.turns_seen >= _SURE_LEAK or growth.now > 0.75 * growth.limit
    length = f"; the loop has {growth.turns:,}" if growth.turns else ""
    yield Finding(
        "error" if crashes or (is_sure and growth.turns) else "warning",
        f"this loop runs out of file descriptors at about turn {fatal_turn:,}",
        growth.place,
        _COPY_IT,
        [
            ("keeps", f"{growth.per_turn:.2g} more with each of {growth.turns_seen} turns{length}"),
            *[("fills", ", ".join(growth.fills))] * bool(growth.fills),
            ("limit", f"{growth.limit:,} (ulimit -n)"),
        ],
        {"limit": growth.limit, "kept_per_turn": round(growth.per_turn, 2), "turn": fatal_turn},
        cause=str(growth.place),
        explains=crashes,
    )
