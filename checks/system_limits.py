"""Shared memory and file descriptors, projected from the trials to the real job."""

from __future__ import annotations

import itertools
import math
import re
import statistics
from collections.abc import Iterator
from dataclasses import dataclass

from ddpdoctor.evidence.base import Frame
from ddpdoctor.evidence.loaders import BatchLoaded, TrialEnded
from ddpdoctor.evidence.measures import Inventory
from ddpdoctor.evidence.rehearsal import Growth
from ddpdoctor.evidence.units import counted, size_text
from ddpdoctor.evidence.view import Evidence, LoaderView
from ddpdoctor.finding import Finding, Fix, Severity, check

from . import deliveries
from .common import cells_text, message_text

_SHM_FULL = re.compile(
    r"shared memory.*No space left|unable to write to file </torch_|bus error", re.I
)
NO_DESCRIPTORS = re.compile(r"Too many open files|0 items of ancdata")
_HEADROOM = 1.5
_DOCKER_DEFAULT = 64 << 20
_DESCRIPTORS_PER_WORKER = 4
# A bounded cache of open files looks like a leak in a short trial. Few caches hold more than this
# many, so beyond it the leak is taken as certain.
_SURE_LEAK = 256
_COPY_IT = Fix(
    "A tensor from a worker holds a descriptor for as long as it is kept. Keep a copy instead, and "
    "close any file that the loop opens.",
    "kept.append(tensor.clone())",
)


def _batches(evidence: Evidence, view: LoaderView) -> list[BatchLoaded]:
    return [batch for result in view.cells for batch in evidence.during(result.trial, BatchLoaded)]


def _failing(evidence: Evidence, view: LoaderView, pattern: re.Pattern[str]) -> list[TrialEnded]:
    failed = evidence.open_failures(view)
    return [
        result for result in failed if result.failure and pattern.search(result.failure.message)
    ]


@dataclass
class _Need:
    view: LoaderView
    batch: int
    in_flight: int
    dataset: int

    @property
    def size(self) -> int:
        return self.batch * self.in_flight + self.dataset

    @property
    def text(self) -> str:
        facts = self.view.facts
        text = f"{self.view.name}: {size_text(self.batch)} a batch x {self.in_flight}"
        if self.in_flight == facts.workers * facts.prefetch + 1:
            text += (
                f" ({counted(facts.workers, 'worker')} x {facts.prefetch} prefetched + 1 in use)"
            )
        text += f" + {size_text(self.dataset)} of tensors in the dataset" if self.dataset else ""
        return f"{text} = {size_text(self.size)}"


def _need(evidence: Evidence, view: LoaderView, workers: int, is_spawned: bool) -> _Need:
    facts = view.facts
    batch = max((batch.tensor_bytes for batch in _batches(evidence, view)), default=0)
    workers *= facts.uses_shared_memory
    in_flight = min(workers * facts.prefetch + 1, facts.epoch_batches or 1 << 30) if workers else 0
    held = [h for stock in evidence.about(view, Inventory)[:1] for h in stock.holdings]
    dataset = sum(h.size for h in held if h.kind == "tensor") if is_spawned and workers else 0
    return _Need(view, batch, in_flight, dataset)


def more_shm(needed: float) -> Fix:
    mebibytes = 2 ** math.ceil(math.log2(max(needed * _HEADROOM / 2**20, 128)))
    amount, unit = (mebibytes // 1024, "g") if mebibytes >= 1024 else (mebibytes, "m")
    return Fix(
        f"Start the container with --shm-size={amount}{unit}. Otherwise use fewer workers or a "
        "smaller prefetch_factor, or send uint8 and convert in the loop.",
        f"docker run --shm-size={amount}{unit} ...\n\n"
        "# Kubernetes\n"
        "volumes:\n"
        f"  - {{name: shm, emptyDir: {{medium: Memory, sizeLimit: {amount}{unit.upper()}i}}}}\n"
        "volumeMounts:\n"
        "  - {name: shm, mountPath: /dev/shm}",
    )


@check("shm-too-small")
def shm_too_small(evidence: Evidence) -> Iterator[Finding]:
    """The batches that workers have in flight do not fit in /dev/shm."""
    free, ranks = evidence.machine.shm_free, evidence.ranks_per_node
    if free is None:
        return
    views = evidence.loaders
    if evidence.command == "env" and (evidence.machine.shm_size or 0) <= _DOCKER_DEFAULT:
        title = f"/dev/shm is only {size_text(evidence.machine.shm_size or 0)}"
        effect = (
            "effect",
            "batches of images soon fill it; `ddpdoctor check` gives the job's need",
        )
        yield Finding("warning", title, None, more_shm(4 << 30), [effect])
    needs = [_need(evidence, v, v.facts.workers, v.facts.method != "fork") for v in views]
    needs = sorted((need for need in needs if need.size), key=lambda need: -need.size)
    failed = [(v, r) for v in views for r in _failing(evidence, v, _SHM_FULL)]
    # Paddle only reserves its pages. A full /dev/shm then raises no error, but kills the worker
    # with SIGBUS when it writes to them.
    large = [view for view in views if _need(evidence, view, 2, False).size > free]
    failed += [
        (v, r)
        for v in large
        for r in evidence.open_failures(v)
        if r.failure and r.failure.type == "SIGBUS" and (v, r) not in failed
    ]
    # Usually one loader runs at a time (`peak`). The two largest run at once (`together`) if the
    # job validates in the middle of an epoch.
    peak, together = (sum(need.size for need in needs[:n]) * ranks for n in (1, 2))
    severity: Severity = "warning"
    if any(view.is_like_job(result.trial) for view, result in failed):
        severity = "error"
    elif peak > free:
        # The pinning thread takes batches out of shared memory as soon as they come.
        facts, least = needs[0].view.facts, needs[0].batch * 2 * ranks
        severity = "warning" if facts.assumed or (facts.pin_memory and least <= free) else "error"
    elif failed:
        view, trial = failed[0][0], failed[0][1].trial
        needs = [_need(evidence, view, trial.workers, trial.method != "fork")]
        together = needs[0].size * ranks
    elif together <= free:
        return
    details = [("needs", need.text) for need in needs[:2]]
    details += [("ranks", f"x {ranks} on each node = {size_text(together)}")] * (ranks > 1)
    size = size_text(evidence.machine.shm_size or 0)
    details.append(("has", f"/dev/shm is {size}, with {size_text(free)} free"))
    for view, result in failed[:1]:
        results = [r for v, r in failed if v is view]
        details += [("error", message_text(result.failure))] if result.failure else []
        details.append(("shows in", f"{view.name} with {cells_text(results)}"))
    view = needs[0].view if needs else failed[0][0]
    fix = more_shm(max(together, free) + (evidence.machine.shm_size or 0) - free)
    fix.summary += " Or pass use_shared_memory=False." * (view.facts.framework == "paddle")
    yield Finding(
        severity,
        f"/dev/shm is too small for the batches of {view.name}",
        view.facts.place,
        fix,
        details,
        {"needed_bytes": together, "free_bytes": free},
        loader=view.name,
        explains=[result.trial.id for _, result in failed],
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
    failed = _failing(evidence, view, NO_DESCRIPTORS)
    tensors = max((batch.tensors for batch in _batches(evidence, view)), default=0)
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
    crashes = [c for c in evidence.open_crashes() if NO_DESCRIPTORS.search(c.failure.message)]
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
