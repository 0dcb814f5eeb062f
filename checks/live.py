"""A job that `ddpdoctor attach` finds hanging."""

from __future__ import annotations

from collections.abc import Iterator

from ddpdoctor.evidence.attached import Sampled
from ddpdoctor.evidence.base import innermost_user_frame
from ddpdoctor.evidence.view import Evidence
from ddpdoctor.finding import Finding, Fix, check
from ddpdoctor.summary import waiting

from .common import stack_details


def _diagnosis(evidence: Evidence) -> tuple[str, Sampled, str]:
    """The name of the check that reports this hang, the process to look at, and the advice."""
    ranks = waiting.ranks(evidence)
    for rank in ranks:
        for worker in waiting.awaited_workers(evidence, rank) or ():
            advice = (
                "`ddpdoctor scan-dataset` names every sample that hangs. Give this wait a time-out."
            )
            return "worker-hang", worker, advice
    for rank in ranks:
        is_with_others = waiting.collective_of(rank) or (waiting.spins(rank) and len(ranks) > 1)
        if not is_with_others or rank.status == "stopped":
            advice = "Any other rank waits for this one. Find what it is waiting for at this line."
            return "rank-hang", rank, advice
    calls = [(waiting.collective_of(r), str(innermost_user_frame(r.stack))) for r in ranks]
    odd = min(
        ranks,
        key=lambda r: (calls.count(calls[ranks.index(r)]), "barrier" in waiting.collective_of(r)),
    )
    if len(set(calls)) > 1:
        advice = (
            "The ranks are in different collectives. `ddpdoctor rehearse` finds where they part."
        )
        return "collective-mismatch", odd, advice
    advice = "All ranks here agree. Attach on the other nodes, and try `ddpdoctor env` on all."
    if len(ranks) < odd.world_size:
        advice = (
            f"Only {len(ranks)} of this node's {odd.world_size} ranks still run. See why one ended."
        )
    return "rank-hang", odd, advice


def findings(evidence: Evidence, name: str) -> Iterator[Finding]:
    if not waiting.hangs(evidence):
        return
    kind, culprit, advice = _diagnosis(evidence)
    if kind == name:
        told = waiting.sentences(evidence)
        yield Finding(
            "error",
            "; ".join(told),
            innermost_user_frame(culprit.stack),
            Fix(advice),
            [
                ("seen", f"no progress in {culprit.seconds:.0f} s; --seconds watches for longer"),
                ("process", str(culprit.process)),
                *stack_details(culprit.stack),
            ],
            {"pid": culprit.process, "ranks": told},
        )


@check("rank-hang")
def rank_hang(evidence: Evidence) -> Iterator[Finding]:
    """A rank of a running job makes no progress, and the others wait for it."""
    yield from findings(evidence, "rank-hang")
