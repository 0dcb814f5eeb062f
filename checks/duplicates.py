"""Samples that arrive more than once in an epoch."""

from __future__ import annotations

from collections.abc import Iterator

from ddpdoctor.evidence.job import Subgroup
from ddpdoctor.evidence.measures import Drawn, Inspected, Ordering
from ddpdoctor.evidence.rehearsal import TrainedOn
from ddpdoctor.evidence.units import counted
from ddpdoctor.evidence.view import Evidence, LoaderView
from ddpdoctor.finding import Finding, Fix, check

from . import deliveries, inputs
from .common import from_trials
from .deliveries import Delivery
from .randomness import explains_duplicates

_SPLIT_BY_WORKER = Fix(
    "Each worker runs its own copy of __iter__. Give each its share; split the list of files, "
    "where there is one, before reading them.",
    "worker = torch.utils.data.get_worker_info()\n"
    "if worker is not None:\n"
    "    items = itertools.islice(items, worker.id, None, worker.num_workers)",
)
_SPLIT_BY_RANK = Fix(
    "A stream takes no sampler, so __iter__ has to split by rank, and then by worker.",
    "rank, ranks = dist.get_rank(), dist.get_world_size()\n"
    "items = itertools.islice(items, rank, None, ranks)",
)


@check("duplicate-samples")
def duplicate_samples(evidence: Evidence) -> Iterator[Finding]:
    """Workers or ranks deliver the same samples: a stream that is not split, no DistributedSampler,
    or a seed or an order of samples that differs by rank. Without a loader, the model's inputs are
    compared."""
    yield from inputs.duplicates(evidence)
    for view in evidence.loaders:
        if view.facts.stream and explains_duplicates(evidence, view):
            continue
        if view.facts.stream:
            yield from _among_workers(evidence, view)
        if len(view.ranks) > 1 and not view.facts.split_later:
            finding = (_stream_on_ranks if view.facts.stream else _sampler_on_ranks)(evidence, view)
            if finding is not None:
                yield _weighed_for_ranks(evidence, view, finding)


def _repetition(many: Delivery, single: Delivery | None) -> tuple[str, str] | None:
    """Phrases for how the workers repeat samples and for the proof; None if they do not."""
    shares, workers = list(many.by_worker.values()), many.result.trial.workers
    if len(shares) < 2:
        return None
    is_counted = single is not None and single.is_whole_epoch and many.is_whole_epoch
    if single is None or not is_counted:
        proof = deliveries.same_samples(*shares[:2])
        if single and all(deliveries.retraces(share, single.samples) for share in shares[:2]):
            proof = proof or "each worker's values differ from the whole stream's only by noise"
        return (f"each sample arrives {workers} times", proof) if proof else None
    totals = f"{many.count:,} samples come from {workers} workers, and {single.count:,} from one"
    ours, theirs = many.contents, single.contents
    if many.count == workers * single.count:
        proof = "their content is equal" if ours and theirs and set(ours) == set(theirs) else ""
        proof = proof or deliveries.same_samples(*shares[:2])
        proof = proof or deliveries.similar_samples(*shares[:2])
        return (f"each sample arrives {workers} times", f"{totals}; {proof}") if proof else None
    if ours and theirs and set(ours) <= set(theirs) and len(theirs) == single.count:
        extra = (ours - theirs).total()
        return (f"{counted(extra, 'sample')} too many arrive", totals) if extra else None
    return None


def _among_workers(evidence: Evidence, view: LoaderView) -> Iterator[Finding]:
    single = deliveries.alone(evidence, view)
    cells = [result for result in deliveries.working_cells(view) if result.trial.workers > 1]
    judged = [(r, _repetition(deliveries.delivery(evidence, r), single)) for r in cells]
    wrong = [(result, verdict) for result, verdict in judged if verdict]
    if not wrong:
        return
    damage, proof = wrong[0][1]
    finding = from_trials(
        view,
        [result for result, _ in wrong],
        f"the workers of {view.name} do not split its stream: {damage}",
        view.facts.dataset_place,
        _SPLIT_BY_WORKER,
        [("seen", proof)],
        evidence={"among": "workers", "damage": damage},
        cause=f"workers {view.facts.dataset_place or view.name} {damage}",
    )
    finding.wrong_data, finding.explains = finding.explains, []
    yield finding


def _stream_on_ranks(evidence: Evidence, view: LoaderView) -> Finding | None:
    found = [deliveries.delivery(evidence, result) for result in deliveries.own_cells(view)]
    firsts = [next(iter(delivery.by_worker.values()), []) for delivery in found]
    if len(found) < 2:
        return None
    proof = deliveries.same_samples(*firsts[:2])
    proof = proof or deliveries.same_samples(found[0].samples, found[1].samples)
    if not proof:
        return None
    return Finding(
        "error",
        f"the ranks do not split the stream of {view.name}: each sample arrives "
        f"{evidence.world_size} times",
        view.facts.dataset_place or view.facts.place,
        _SPLIT_BY_RANK,
        [("seen", f"ranks 0 and 1 deliver the same samples; {proof}")],
    )


def _hold_same_data(first: Inspected, second: Inspected) -> bool:
    """Whether an index means the same sample on both ranks; some datasets shard inside."""
    pairs = list(zip(first.fingerprints, second.fingerprints, strict=False))
    if first.length != second.length or not pairs:
        return False
    fields = [(x, y) for a, b in pairs for x, y in zip(a.fields, b.fields, strict=False)]
    known = [(x, y) for x, y in fields if x is not None and y is not None]
    if any(a.files != b.files for a, b in pairs) or any(x != y for x, y in known):
        return False
    return len({(tuple(a.fields), tuple(a.files)) for a, _ in pairs}) > 1


def reordering(first: Inspected, second: Inspected) -> Ordering | None:
    theirs = {ordering.path: ordering for ordering in second.orderings}
    for ours in first.orderings:
        other = theirs.get(ours.path)
        if other and ours.unordered == other.unordered and ours.ordered != other.ordered:
            return ours
    return None


def _sampler_on_ranks(evidence: Evidence, view: LoaderView) -> Finding | None:
    drawn = {record.rank: record for record in evidence.about(view, Drawn)}
    inspected = {record.rank: record for record in evidence.about(view, Inspected)}
    ranks = sorted(drawn.keys() & inspected.keys())[:2]
    if len(ranks) < 2:
        return None
    (ours, theirs), contents = (drawn[r] for r in ranks), [inspected[r] for r in ranks]
    is_same_data = _hold_same_data(*contents)
    reordered = None if is_same_data else reordering(*contents)
    is_in_step = ours.keys == theirs.keys
    has_repeats = ours.repeats_by_design or len(set(ours.keys)) < 0.9 * len(ours.keys)
    if not (is_same_data or reordered) or (has_repeats and not is_in_step):
        return None
    facts = view.facts
    takes_all = (facts.epoch_batches or 0) * (facts.batch_size or 1) > 0.9 * (facts.length or 0)
    shared = len(set(ours.keys) & set(theirs.keys))
    is_distributed = "Distributed" in facts.sampler
    if is_in_step or (takes_all and not is_distributed and shared >= 0.01 * len(ours.keys)):
        return _not_split(evidence, view, is_in_step and is_same_data)
    if reordered is not None:
        return _order_differs(view, reordered)
    padding = facts.world_size * (1 if is_distributed else facts.batch_size or 1)
    if shared <= max(facts.world_size, min(padding, len(ours.keys) // 4)):
        return None
    return Finding(
        "error",
        f"the ranks' shares of {view.name} overlap, so other samples are never drawn",
        facts.place,
        Fix(
            "All ranks must shuffle and split alike before each takes its share. Give the sampler, "
            "and any random_split, one seed that does not depend on the rank.",
            "DistributedSampler(dataset, seed=0)\n"
            "random_split(dataset, sizes, torch.Generator().manual_seed(0))",
        ),
        [("seen", f"{shared:,} of the {len(ours.keys):,} samples of rank 0 go to rank 1 as well")],
        {"shared": shared, "per_rank": len(ours.keys)},
    )


def _not_split(evidence: Evidence, view: LoaderView, is_in_step: bool) -> Finding:
    facts = view.facts
    order = "the same samples in the same order" if is_in_step else "the whole dataset"
    advice = "Give it a DistributedSampler, and call its set_epoch before each epoch."
    if "Distributed" in facts.sampler:
        advice = "Its DistributedSampler has the same rank on all. Leave rank and num_replicas out."
    return Finding(
        "error",
        f"{view.name} is not split among the ranks: each sample arrives "
        f"{evidence.world_size} times",
        facts.place,
        Fix(
            advice,
            f"sampler = DistributedSampler(dataset, shuffle={facts.shuffled})\n"
            f"{view.variable} = DataLoader(dataset, sampler=sampler, ...)  # no shuffle=",
        ),
        [("seen", f"its {facts.sampler} gives ranks 0 and 1 {order}")],
        {"sampler": facts.sampler, "times": evidence.world_size},
    )


def _order_differs(view: LoaderView, ordering: Ordering) -> Finding:
    return Finding(
        "error",
        f"{ordering.path} is in another order on each rank, so their shares overlap",
        ordering.place or view.facts.place,
        Fix(
            "The sampler splits indexes, which must mean the same on every rank. Sort the list "
            "(a set's or a folder's order varies), and leave shuffling to the sampler."
        ),
        [("effect", "with 2 ranks, about a quarter of the samples come twice and as many never")],
        {"path": ordering.path},
    )


def _is_split_by_hand(evidence: Evidence, view: LoaderView) -> bool:
    """Each rank keeps a share of the stored batches, or begins with the one of its own number."""
    key, seen = view.facts.key, evidence.of(TrainedOn)
    firsts = {record.rank: record.stored[key] for record in seen if key in record.stored}
    is_in_turn = len(firsts) > 1 and all(rank == batch for rank, batch in firsts.items())
    return is_in_turn or any(key in record.thinned_out for record in seen)


def _weighed_for_ranks(evidence: Evidence, view: LoaderView, finding: Finding) -> Finding:
    finding.loader, finding.cause = view.name, f"ranks {view.facts.key}"
    finding.evidence["among"] = "ranks"
    if not evidence.trains_on(view):
        finding.severity = "note"
        finding.details.append(
            ("but", "the job was not seen to train on it; then this costs only time")
        )
        finding.fix = Fix("To save that time, split it among the ranks and reduce the metrics.")
    elif _is_split_by_hand(evidence, view):
        finding.severity = "note"
        finding.details.append(("but", "the job stores its batches, and shares them out itself"))
    elif evidence.of(Subgroup):
        finding.severity = "note"
        finding.details.append(("but", "the job has groups of ranks, which may share one model"))
    else:
        finding.wrong_data = [result.trial.id for result in deliveries.own_cells(view)]
    return finding
