"""Duplicates in a job that has no loader, from what its model is fed."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import pairwise

from ddpdoctor.evidence.job import Subgroup
from ddpdoctor.evidence.rehearsal import Wrapped
from ddpdoctor.evidence.resuming import StateAtStep
from ddpdoctor.evidence.training import Backward
from ddpdoctor.evidence.view import Evidence
from ddpdoctor.finding import Finding, Fix

from .common import grouped

# With fewer, the input may be a constant, such as a grid of coordinates.
_FEWEST_BATCHES = 4


def duplicates(evidence: Evidence) -> Iterator[Finding]:
    if any(view.facts.iterated and evidence.trains_on(view) for view in evidence.loaders):
        return
    for passes in grouped(evidence.of(Backward), lambda each: each.script_stage).values():
        if any(each.batch for each in passes):
            continue
        by_rank = grouped(sorted(passes, key=lambda each: each.rank), lambda each: each.rank)
        ours, *others = by_rank.values()
        yield from _among_ranks(evidence, ours, others[0]) if others else ()
        yield from _after_reseeding(evidence, ours)


def _among_ranks(
    evidence: Evidence, ours: list[Backward], theirs: list[Backward]
) -> Iterator[Finding]:
    pairs = [(a, b) for a, b in zip(ours, theirs, strict=False) if a.fed and b.fed]
    if any(a.fed != b.fed for a, b in pairs) or len({a.fed for a, _ in pairs}) < _FEWEST_BATCHES:
        return
    finding = Finding(
        "error",
        f"all ranks train on the same batches: each sample arrives {evidence.world_size} times",
        ours[0].place,
        Fix(
            "Seed each rank's draws by its rank, or give each its own share of the data. DDP "
            "copies rank 0's weights, so the model needs no common seed.",
            "torch.manual_seed(seed + dist.get_rank())",
        ),
        [("seen", f"ranks 0 and 1 fed the model equal inputs in all {len(pairs)} backward passes")],
        {"among": "ranks", "times": evidence.world_size},
    )
    if evidence.of(Subgroup) or not evidence.of(Wrapped):
        finding.severity = "note"
        finding.details.append(("but", "that is right if the ranks share one model among them"))
    elif any(a.loss != b.loss for a, b in pairs):
        finding.severity = "warning"
        finding.details.append(("but", "their losses differ, so each may use its own part"))
    yield finding


def _after_reseeding(evidence: Evidence, passes: list[Backward]) -> Iterator[Finding]:
    """A new optimizer means a new model, which may well start from the same seed."""
    starts = [r.time for r in evidence.of(StateAtStep) if r.pid == passes[0].pid and not r.stateful]
    seen: dict[tuple[int, ...], Backward] = {}
    for one, following in pairwise(passes):
        if not (one.fed and one.fed != following.fed and one.has_drawn and following.has_drawn):
            continue
        earlier = seen.setdefault((one.fed, following.fed, following.generators), following)
        if earlier is not following and not any(
            earlier.time < t < following.time for t in starts[1:]
        ):
            yield Finding(
                "warning",
                "the job draws the same batches again, as its generators are seeded anew",
                one.place,
                Fix("Seed once, or by the epoch. Give a validation a generator of its own."),
                [("seen", f"step {following.steps + 1} repeats step {earlier.steps + 1}")],
                {"among": "epochs"},
            )
            return
