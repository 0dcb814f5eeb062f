"""Say which limits were learnt from the model, and which batches were tried on it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from ..evidence.extremes import DealingBegan, DealingEnded, Dealt, DealtEnded, Learnt, Limit
from ..evidence.job import NotExamined
from ..evidence.units import counted
from ..evidence.view import Evidence, LoaderView
from ..paths import at

_DEALT_SHOWN = 6
_LIMITS_SHOWN = 8
_NOT_SO_FAR = "the script did not get so far; `rehearse` goes further"


class Tried(NamedTuple):
    dealt: Dealt
    # None if the run ended first.
    ending: DealtEnded | None

    @property
    def has_failed(self) -> bool:
        return self.ending is not None and self.ending.outcome != "passed"


def trials(evidence: Evidence) -> list[Tried]:
    def ending_of(dealt: Dealt) -> DealtEnded | None:
        later = (e for e in evidence.of(DealtEnded) if e.time >= dealt.time or not e.time)
        return next((e for e in later if (e.pid, e.number) == (dealt.pid, dealt.number)), None)

    # A scan stands, while a rehearsal that is run again deals again.
    is_scan = evidence.command == "scan-dataset"
    current = [d for d in evidence.of(Dealt) if is_scan or d.attempt == evidence.end.attempt]
    return [Tried(dealt, ending_of(dealt)) for dealt in current]


def passed_anyway(evidence: Evidence) -> set[str]:
    """The details of faults whose samples the model all took: there the limit does not hold."""
    ended = [t for t in trials(evidence) if t.ending and not t.dealt.detail.startswith("masked")]
    return {t.dealt.detail for t in ended} - {t.dealt.detail for t in ended if t.has_failed}


def limits_of(evidence: Evidence, view: LoaderView) -> list[Limit]:
    learnt = (limit for record in evidence.about(view, Learnt) for limit in record.limits)
    return list({limit.identity: limit for limit in learnt}.values())


def layer_text(limit: Limit) -> str:
    noun = {"index": "entries", "class": "classes", "length": "positions"}[limit.kind]
    where = at(limit.place)
    return f"{limit.layer}{where}, with {limit.size:,} {noun}"


def range_text(limit: Limit) -> str:
    if limit.kind == "length":
        return f"at most {limit.high:,} long"
    ignored = "" if limit.ignore_index is None else f" ({limit.ignore_index} is ignored)"
    return f"{limit.low} to {limit.high}{ignored}"


def _holding(evidence: Evidence, view: LoaderView) -> list[Limit]:
    refuted = passed_anyway(evidence)
    return [limit for limit in limits_of(evidence, view) if limit.detail("above") not in refuted]


def as_data(evidence: Evidence, view: LoaderView) -> list[dict[str, Any]]:
    return [
        {
            "field": limit.field_name,
            "kind": limit.kind,
            "layer": limit.layer,
            "low": limit.low,
            "high": limit.high,
            "ignore_index": limit.ignore_index,
        }
        for limit in _holding(evidence, view)
    ]


def lines(evidence: Evidence) -> Iterator[tuple[str, str]]:
    names = {view.facts.key: view.name for view in evidence.loaders}
    learnt = [
        f"{limit.field_name} of {view.name}: {range_text(limit)}, for {layer_text(limit)}"
        + "; but the job copes with more" * (limit not in _holding(evidence, view))
        for view in evidence.loaders
        if not any(record.borrowed_from for record in evidence.about(view, Learnt))
        for limit in limits_of(evidence, view)
    ]
    if learnt:
        yield "learnt", _first_of(list(dict.fromkeys(learnt)), _LIMITS_SHOWN)
    elif evidence.command == "scan-dataset" and evidence.reached_training:
        yield "learnt", "no limits: no field was seen to index a table or a loss"
    dealt = [
        f"{names.get(t.dealt.loader)}: {batch_text(t.dealt, evidence)}"
        for t in trials(evidence)
        if t.dealt.extreme not in ("first", "suspect")
    ]
    if dealt:
        yield "dealt", _first_of(list(dict.fromkeys(dealt)), _DEALT_SHOWN)


def _first_of(texts: list[str], count: int) -> str:
    more = [f"and {len(texts) - count:,} more"] * (len(texts) > count)
    return "\n".join([*texts[:count], *more])


def batch_text(dealt: Dealt, evidence: Evidence) -> str:
    sample = f" (sample {dealt.samples[0].index})" if dealt.samples else ""
    is_one_of_ranks = evidence.ranks_run > 1 and dealt.extreme != "last"
    return dealt.text + sample + f", to rank {dealt.rank}" * is_one_of_ranks


def gaps(evidence: Evidence) -> Iterator[NotExamined]:
    ended = [t for t in trials(evidence) if t.ending and t.dealt.extreme != "first"]
    untried = {
        b.pid: b.batches - sum(t.dealt.pid == b.pid for t in ended)
        for b in evidence.of(DealingBegan)
    }
    untried.update({end.pid: end.untried for end in evidence.of(DealingEnded)})
    if left := sum(untried.values()):
        why = "another had ended the script" if ended and ended[-1].has_failed else _NOT_SO_FAR
        yield NotExamined(f"the model on {counted(left, 'extreme batch')}", why)
