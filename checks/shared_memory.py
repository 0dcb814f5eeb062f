"""Shared memory, projected from the trials to the real job."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass

from ddpdoctor.evidence.measures import Inventory
from ddpdoctor.evidence.units import counted, size_text
from ddpdoctor.evidence.view import Evidence, LoaderView
from ddpdoctor.finding import Finding, Fix, Severity, check

from .common import batches_of, cells_text, failing_with, message_text

_SHM_FULL = re.compile(
    r"shared memory.*No space left|unable to write to file </torch_|bus error", re.I
)
_HEADROOM = 1.5
_DOCKER_DEFAULT = 64 << 20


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
    batch = max((batch.tensor_bytes for batch in batches_of(evidence, view)), default=0)
    workers *= facts.uses_shared_memory
    in_flight = min(workers * facts.prefetch + 1, facts.epoch_batches or 1 << 30) if workers else 0
    held = [h for stock in evidence.about(view, Inventory)[:1] for h in stock.holdings]
    dataset = sum(h.size for h in held if h.kind == "tensor") if is_spawned and workers else 0
    return _Need(view, batch, in_flight, dataset)


def _more_shm(needed: float) -> Fix:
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
        yield Finding("warning", title, None, _more_shm(4 << 30), [effect])
    needs = [_need(evidence, v, v.facts.workers, v.facts.method != "fork") for v in views]
    needs = sorted((need for need in needs if need.size), key=lambda need: -need.size)
    failed = [(v, r) for v in views for r in failing_with(evidence, v, _SHM_FULL)]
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
    fix = _more_shm(max(together, free) + (evidence.machine.shm_size or 0) - free)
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
