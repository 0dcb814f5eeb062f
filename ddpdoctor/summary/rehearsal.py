"""Say how far a rehearsal got: its steps, branches and collectives, and what it left open."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from ..evidence.collective_matcher import CollectiveMatcher
from ..evidence.job import NotExamined
from ..evidence.loaders import STREAM_BATCHES, STREAM_SAMPLES, BatchLoaded, TrialEnded
from ..evidence.rehearsal import (
    Collective,
    Epoch,
    Joined,
    LoopEnded,
    Reached,
    Stepped,
)
from ..evidence.units import counted
from ..evidence.view import Evidence, LoaderView
from ..paths import at, place_text
from . import learning, resuming

_COLLECTIVES_SHOWN = 8


def call_text(call: Collective | None) -> str:
    if call is None:
        return "has ended"
    text = call.kind + (f" of {call.detail}" if call.detail else "")
    text += at(call.place)
    return text + (f", while it handles {call.handling}" if call.handling else "")


def collectives(evidence: Evidence) -> list[dict[str, Any]]:
    rows = []
    for number, calls in CollectiveMatcher(evidence.records).last_calls(_COLLECTIVES_SHOWN):
        members = next(iter(calls.values())).members
        agree = len(calls) == len(members) and len({call.signature for call in calls.values()}) == 1
        texts = {str(rank): call_text(calls[rank]) if rank in calls else "" for rank in members}
        rows.append({"number": number, "agree": agree, "ranks": texts})
    return rows


def lines(evidence: Evidence) -> Iterator[tuple[str, str]]:
    steps = max((record.count for record in evidence.of(Stepped)), default=0)
    loops = [loop for loop in evidence.of(LoopEnded) if loop.trained and loop.rank == 0]
    passes = {(e.loader, e.number) for e in evidence.of(Epoch) if e.trained and e.rank == 0}
    epochs = max([len(passes), *(loop.turns for loop in loops if loop.over_epochs)])
    if steps:
        in_epochs = f" in {counted(epochs, 'epoch')}" if epochs else ""
        yield "trained", counted(steps, "step") + in_epochs
    yield from learning.lines(evidence)
    reached = {record.site: record for record in evidence.of(Reached)}.values()
    if reached:
        yield "reached", "\n".join(f"{place_text(r.place)} ({r.counter} = {r.at})" for r in reached)
    yield from resuming.lines(evidence)


def equal_shares(evidence: Evidence) -> Iterator[NotExamined]:
    """Each rank's number of batches is known."""
    for view in evidence.loaders:
        is_projected = view.facts.real_batches or len(view.ranks) == 1
        if evidence.world_size > evidence.ranks_run and not is_projected:
            what = f"the batches of {view.name} on all {evidence.world_size} ranks"
            yield NotExamined(what, "its split among ranks is not one that can be worked out")
        if view.facts.stream and len(view.ranks) > 1 and not evidence.of(Joined):
            yield from _of_stream(evidence, view)


def _of_stream(evidence: Evidence, view: LoaderView) -> Iterator[NotExamined]:
    own = [r for r in view.cells if r.outcome == "ok" and view.is_like_job(r.trial)]
    unfinished = [result for result in own if not result.exhausted]
    epochs = [e for e in evidence.about(view, Epoch) if e.loop and e.has_collectives]
    if not unfinished or all(epoch.loop_may_break for epoch in epochs):
        return
    what = f"whether {view.name} ends after equally many batches on all ranks"
    why = f"it had not ended after {counted(min(r.batches for r in unfinished), 'batch')}"
    is_late = len(unfinished) < len(own) or not all(_is_long(evidence, r) for r in unfinished)
    why += ", when time ran out; a higher --sample-timeout allows more" if is_late else ""
    yield NotExamined(what, why, blocking=is_late)


def _is_long(evidence: Evidence, result: TrialEnded) -> bool:
    samples = sum(batch.count for batch in evidence.during(result.trial, BatchLoaded))
    return result.batches >= STREAM_BATCHES or samples >= STREAM_SAMPLES
