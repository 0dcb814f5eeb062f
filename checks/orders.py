"""A shuffled order that is the same in every epoch."""

from __future__ import annotations

from collections.abc import Iterator

from ddpdoctor.evidence.rehearsal import Cycled, Epoch, StaleState
from ddpdoctor.evidence.training import EpochTried
from ddpdoctor.evidence.view import Evidence, LoaderView
from ddpdoctor.finding import Finding, Fix, Severity, check

# With fewer samples than this, two shuffles may agree by chance.
_FEWEST_SAMPLES = 12


def _cycled(evidence: Evidence, view: LoaderView) -> Iterator[Finding]:
    cycles = [cycle for cycle in evidence.about(view, Cycled) if cycle.rank == view.facts.rank]
    cycles = [cycle for cycle in cycles if cycle.attempt == cycles[-1].attempt]
    batches = view.facts.epoch_batches or 0
    if not cycles or not view.facts.shuffled or batches < 2 or not evidence.trains_on(view):
        return
    cycle, details = cycles[-1], [("effect", "it keeps every batch of the first pass in memory")]
    if cycle.turns is not None and cycle.turns <= batches:
        return
    severity: Severity = "error" if cycle.turns or cycle.is_endless else "warning"
    details += [("if", "the job takes more batches than that")] * (severity == "warning")
    if cycle.number > 1:
        severity = "note"
        details.append(("but", "the job starts the cycle anew, and so shuffles, now and then"))
    yield Finding(
        severity,
        f"itertools.cycle repeats the first {batches:,} batches of {view.name} in one order",
        cycles[0].place or view.facts.place,
        Fix(
            "Order and augmentations are those of the first pass for ever. Start each pass afresh.",
            "def forever(loader):\n    for epoch in itertools.count():\n"
            + "        loader.sampler.set_epoch(epoch)\n" * ("Distributed" in view.facts.sampler)
            + "        yield from loader",
        ),
        details,
        {"cycled": True},
        loader=view.name,
        cause=f"cycle {view.facts.key}",
    )


def _repeated(evidence: Evidence, view: LoaderView) -> Iterator[Finding]:
    facts, tried = view.facts, evidence.about(view, EpochTried)
    mine = [epoch for epoch in evidence.about(view, Epoch) if epoch.rank == facts.rank]
    passes = [e for e in {epoch.number: epoch for epoch in mine}.values() if e.epoch_sampler]
    trained = [e for e in passes if e.trained or not evidence.reached_training]
    is_repeated = len(trained) > 1 and len({epoch.order for epoch in trained}) == 1
    is_long = (facts.length or 0) >= _FEWEST_SAMPLES or facts.stream
    if not (is_repeated and is_long and evidence.trains_on(view)):
        return
    # Where workers keep an old epoch, the job does call it; stale-worker-state says so.
    if facts.stream and evidence.about(view, StaleState):
        return
    would_change = any(each.changes_order for each in tried)
    is_sure = would_change or (facts.shuffled and not facts.stream)
    if not (is_sure or any(each.seems_meant_to for each in tried)):
        return
    path, taker = trained[0].epoch_sampler, facts.dataset if facts.stream else facts.sampler
    details = [("seen", f"{len(trained)} epochs began with the same samples in the same order")]
    details += [("tried", "given another epoch, it has another order")] * would_change
    fix = Fix(
        f"Its {taker} shuffles by the epoch, and must be told it.",
        f"{view.variable}.{path}.set_epoch(epoch)  # before each epoch's loop",
    )
    if not is_sure:
        details.append(("tried", "set_epoch does not change its order"))
        fix = Fix(f"Make the epoch part of the seed with which {taker} shuffles.")
    yield Finding(
        "error" if is_sure else "warning",
        f"{view.name} is shuffled the same way in every epoch",
        trained[0].loop or facts.place,
        fix,
        details,
        {"sampler": path} if is_sure else {},
        loader=view.name,
        cause=facts.key,
    )


@check("missing-set-epoch")
def missing_set_epoch(evidence: Evidence) -> Iterator[Finding]:
    """A shuffled loader gives the same order in every epoch: its sampler or stream is not told the
    epoch, or itertools.cycle repeats its first pass."""
    for view in evidence.loaders:
        yield from _cycled(evidence, view)
        yield from _repeated(evidence, view)
