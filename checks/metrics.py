"""A validation whose result is that of one rank's share."""

from __future__ import annotations

import math
from collections.abc import Iterator

from ddpdoctor.evidence.measures import Drawn
from ddpdoctor.evidence.rehearsal import Collective, Epoch, FileUse
from ddpdoctor.evidence.training import Backward
from ddpdoctor.evidence.view import Evidence, LoaderView
from ddpdoctor.finding import Finding, Fix, check


def _is_split(evidence: Evidence, view: LoaderView) -> bool:
    shares = list({each.rank: set(each.keys) for each in evidence.about(view, Drawn)}.values())
    is_disjoint = len(shares) > 1 and 2 * len(shares[0] & shares[1]) < len(shares[0])
    return is_disjoint or (view.facts.split_later and len(view.ranks) > 1)


def _may_be_gathered(evidence: Evidence, epoch: Epoch) -> bool:
    """Before the rank trains on. Ranks may also pool their results in files."""
    later = (r.time for r in evidence.of(Backward) if r.pid == epoch.pid and r.time > epoch.began)
    end = next(later, math.inf)
    calls = [call for call in evidence.of(Collective) if not call.automatic]
    calls = [call for call in calls if "barrier" not in call.kind and "broadcast" not in call.kind]
    writes = [use for use in evidence.of(FileUse) if use.is_write and not use.is_checkpoint]
    exchanges = [*calls, *(use for use in writes if use.rank)]
    return any(each.rank == epoch.rank and epoch.began < each.time < end for each in exchanges)


@check("unreduced-metric")
def unreduced_metric(evidence: Evidence) -> Iterator[Finding]:
    """Validation is split among the ranks, and their results are never brought together."""
    is_whole = not evidence.crashes and evidence.end.is_orderly
    for view in evidence.loaders if is_whole and evidence.reached_training else ():
        passes = [epoch for epoch in evidence.about(view, Epoch) if epoch.ran_model]
        if not passes or evidence.trains_on(view) or not _is_split(evidence, view):
            continue
        if not any(_may_be_gathered(evidence, epoch) for epoch in passes):
            yield Finding(
                "note",
                f"{view.name} is split among the ranks, and its results are never gathered",
                passes[0].loop or view.facts.place,
                Fix(
                    "Add up the ranks' sums and counts before dividing.",
                    "totals = torch.tensor([loss_sum, count], device=device)\n"
                    "dist.all_reduce(totals)",
                ),
                [("effect", f"what a rank logs or decides rests on 1/{evidence.world_size} of it")],
                loader=view.name,
            )
