"""Say how far a rehearsal got: its steps, epochs and branches, and whether it resumed."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from ..evidence.collective_matcher import CollectiveMatcher
from ..evidence.job import Crash, NotExamined
from ..evidence.rehearsal import (
    Branches,
    Collective,
    Epoch,
    FileUse,
    LoopEnded,
    Periodic,
    Reached,
    Stepped,
)
from ..evidence.units import counted
from ..evidence.view import Evidence
from ..paths import place_text, shown

# What a script that resumes with nothing left to do raises, when it prints its last loss.
_NOTHING_RAN = ("NameError", "UnboundLocalError", "ZeroDivisionError")
_COLLECTIVES_SHOWN = 8


def resumed_from(evidence: Evidence) -> FileUse | None:
    """The first read of a checkpoint that the rehearsal wrote."""
    uses = [record for record in evidence.side_run("resume") if isinstance(record, FileUse)]
    for position, use in enumerate(uses):
        is_new = any(earlier.is_write and earlier.path == use.path for earlier in uses[:position])
        if not use.is_write and not is_new and use.path in evidence.end.diverted:
            return use
    return None


def _crash_on_resuming(evidence: Evidence) -> Crash | None:
    crashes = [r for r in evidence.side_run("resume") if isinstance(r, Crash) and r.main]
    return min(crashes, key=lambda crash: crash.time, default=None)


def resuming_crash(evidence: Evidence) -> Crash | None:
    """One that is the user's."""
    crash = _crash_on_resuming(evidence)
    if crash is None or crash.failure.attribution or "shortening" in crash.suspects:
        return None
    had_finished = not any(loop.was_cut for loop in evidence.of(LoopEnded) if loop.over_epochs)
    return None if had_finished and crash.failure.type in _NOTHING_RAN else crash


def call_text(call: Collective | None) -> str:
    if call is None:
        return "has ended"
    text = call.kind + (f" of {call.detail}" if call.detail else "")
    text += f" at {place_text(call.place)}" if call.place else ""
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
    reached = {record.site: record for record in evidence.of(Reached)}.values()
    if reached:
        yield "reached", "\n".join(f"{place_text(r.place)} ({r.counter} = {r.at})" for r in reached)
    read = resumed_from(evidence)
    if read is not None and _crash_on_resuming(evidence) is None:
        yield "resumed", f"from {shown(read.path)}"


def omissions(evidence: Evidence) -> Iterator[NotExamined]:
    reached = {record.site for record in evidence.of(Reached)}
    missed = {place_text(test.place) for test in evidence.of(Periodic) if test.site not in reached}
    tests = [
        (place_text(p), t)
        for b in evidence.of(Branches)
        for p, t in zip(b.places, b.taken, strict=True)
    ]
    missed |= {place for place, _ in tests} - {place for place, taken in tests if taken}
    missed -= {place_text(record.place) for record in evidence.of(Reached)}
    if missed and not evidence.crashes:
        what = f"the {'branches' if len(missed) > 1 else 'branch'} at {', '.join(sorted(missed))}"
        yield NotExamined(what, "the shortened loops never met the condition")
    if evidence.reached_training:
        yield from _of_resuming(evidence)
    for view in evidence.loaders:
        is_projected = view.facts.real_batches or len(view.ranks) == 1
        if evidence.world_size > evidence.ranks_run and not is_projected:
            what = f"the batches of {view.name} on all {evidence.world_size} ranks"
            yield NotExamined(what, "its split among ranks is not one that can be worked out")


def _of_resuming(evidence: Evidence) -> Iterator[NotExamined]:
    crash, read = _crash_on_resuming(evidence), resumed_from(evidence)
    if not evidence.side_run("resume"):
        saved = any(use.is_write and use.is_checkpoint for use in evidence.of(FileUse))
        has_failed = saved or evidence.crashes or evidence.end.how not in ("exited", "done")
        yield NotExamined(
            "resuming", "the run ended first" if has_failed else "it wrote no checkpoint"
        )
    elif read is None:
        why = "run again, it read no checkpoint; if that needs a flag, give it with --resume-args"
        yield NotExamined("resuming", why + (f" ({crash.failure.headline})" if crash else ""))
    elif crash is not None and resuming_crash(evidence) is None:
        why = f"it raised {crash.failure.headline}, which may come from the shortened first run"
        attribution = crash.failure.attribution
        yield NotExamined("resuming", attribution.text if attribution else why)
