"""Samples that never arrive."""

from __future__ import annotations

from collections.abc import Iterator

from ddpdoctor.evidence.units import counted
from ddpdoctor.evidence.view import Evidence, LoaderView
from ddpdoctor.finding import Finding, Fix, check

from . import deliveries
from .common import from_trials, most_telling, stack_details, trial_samples

# A stream may lose this share of its samples without a finding. Jobs often drop a small remainder
# on purpose, to give all workers equally many.
_REMAINDER = 0.02
_SPLIT_ALL = Fix(
    "Split with a stride, which leaves nothing over; and have at least as many shards as there "
    "are workers on all ranks together.",
    "mine = shards[worker.id :: worker.num_workers]",
)


@check("missing-samples")
def missing_samples(evidence: Evidence) -> Iterator[Finding]:
    """An epoch ends early, or the workers of a stream leave part of it out."""
    for view in evidence.loaders:
        yield from _stop_iteration(evidence, view)
        yield from _no_full_batch(evidence, view)
        if view.facts.stream and evidence.command != "scan-dataset":
            yield from _of_stream(evidence, view)


def _stop_iteration(evidence: Evidence, view: LoaderView) -> Iterator[Finding]:
    failed = [
        result
        for result in evidence.open_failures(view)
        if result.failure and result.failure.type == "StopIteration" and not view.facts.stream
    ]
    chosen = most_telling(view, failed) if failed else None
    if chosen is not None and chosen.failure is not None:
        finding = from_trials(
            view,
            failed,
            f"an epoch of {view.name} ends early: StopIteration escapes from its dataset",
            chosen.failure.place,
            Fix("It is taken for the end of the epoch. Catch it, or give next() a default."),
            [
                ("effect", f"the rest of its {view.facts.length or 'many'} samples is dropped"),
                *stack_details(chosen.failure.frames),
            ],
            samples=trial_samples(chosen),
        )
        finding.wrong_data = finding.explains
        yield finding


def _no_full_batch(evidence: Evidence, view: LoaderView) -> Iterator[Finding]:
    facts = view.facts
    if (
        facts.drop_last
        and facts.length
        and not any(facts.real_batches or [facts.epoch_batches != 0])
    ):
        share = f" on each of {evidence.world_size} ranks" if facts.world_size > 1 else ""
        yield Finding(
            "error" if evidence.trains_on(view) else "warning",
            f"{view.name} yields no batch: drop_last drops its {counted(facts.length, 'sample')}",
            facts.place,
            Fix("Use a smaller batch size, or drop_last=False."),
            [("sizes", f"a batch needs {facts.batch_size} samples{share}")],
            loader=view.name,
        )


def _of_stream(evidence: Evidence, view: LoaderView) -> Iterator[Finding]:
    facts, single = view.facts, deliveries.alone(evidence, view)
    found = [deliveries.delivery(evidence, result) for result in deliveries.working_cells(view)]
    whole = [delivery for delivery in found if delivery.is_whole_epoch]
    singles = {delivery.count for delivery in whole if delivery.result.trial.workers <= 1}
    # If the cells with at most one worker disagree on the count, the stream filters at random,
    # and no count is expected.
    expected = single.count if single and single.is_whole_epoch and len(singles) == 1 else 0
    dropped = (facts.batch_size or 1) - 1 if facts.drop_last else 0

    def lost(delivery: deliveries.Delivery, of: int) -> bool:
        workers = max(delivery.result.trial.workers, 1)
        return of - delivery.count > max(workers * dropped, workers - 1, _REMAINDER * of)

    short = [delivery for delivery in whole if lost(delivery, expected)]
    idle = [
        d
        for d in whole
        if 0 < len(d.by_worker) < d.result.trial.workers and d.result.trial.as_configured
    ]
    if short:
        count, workers = short[0].count, short[0].result.trial.workers
        finding = from_trials(
            view,
            [delivery.result for delivery in short],
            f"the workers of {view.name} leave out {expected - count:,} of {expected:,} samples",
            facts.dataset_place,
            _SPLIT_ALL,
            [
                (
                    "seen",
                    f"{workers} workers deliver {count:,} samples, and one delivers {expected:,}",
                )
            ],
            evidence={"delivered": count, "expected": expected},
        )
        finding.wrong_data, finding.explains = finding.explains, []
        yield finding
    elif whole and facts.length and lost(whole[0], facts.length // facts.world_size):
        yield Finding(
            "warning",
            f"an epoch of {view.name} ends after {whole[0].count:,} samples, but len() says "
            f"{facts.length:,}",
            facts.dataset_place,
            Fix("Find what __iter__ skips, or correct __len__: schedules are computed from it."),
            evidence={"delivered": whole[0].count, "expected": facts.length},
            loader=view.name,
        )
    elif idle:
        busy, workers = len(idle[0].by_worker), idle[0].result.trial.workers
        yield Finding(
            "note",
            f"only {busy} of the {workers} workers of {view.name} get any samples",
            facts.dataset_place,
            Fix(f"None is lost. Use more shards, or num_workers={busy}."),
            loader=view.name,
        )
