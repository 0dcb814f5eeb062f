"""Ranks that do not make the same collectives: other calls, more batches, or unused parameters."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Iterator

from ddpdoctor.evidence.base import Frame, innermost_user_frame
from ddpdoctor.evidence.collective_matcher import CollectiveMatcher, Divergence
from ddpdoctor.evidence.job import Crash
from ddpdoctor.evidence.rehearsal import Collective, Deadlock, Epoch, Joined, Unused
from ddpdoctor.evidence.units import counted, numbered
from ddpdoctor.evidence.view import Evidence, LoaderView
from ddpdoctor.finding import Finding, Fix, check
from ddpdoctor.paths import at, place_text, source_line
from ddpdoctor.summary.rehearsal import call_text

from . import deliveries, live
from .common import grouped, listed, some
from .dealt import naming_dealt_batch

# A check puts this into `explains` to claim the ranks' divergence or deadlock. One name is enough,
# as a run has at most one.
_OUT_OF_STEP = "ranks-out-of-step"
_HANG = ("effect", "NCCL waits until its time-out, 10 to 30 minutes, or returns wrong numbers")
# Only to break a tie between two branches that one rank each has taken.
_ABOUT_RANKS = re.compile(r"rank|master|chief|main_?proc|is_main|primary|global_zero", re.I)
_SAME_ORDER = (
    "Every rank must make the same collectives in the same order. Move this one out of the "
    "branch that only some take, or let all ranks agree on the branch first."
)
_SAME_LAYERS = Fix(
    "A layer that makes a collective must run on every rank or on none. Decide alike on all ranks "
    "whether to skip it, or run it everywhere and leave its result out."
)


def _divergence(evidence: Evidence) -> Divergence | None:
    divergence = CollectiveMatcher(evidence.records).divergence
    first = next((crash for crash in evidence.crashes if crash.main), None)
    if (
        divergence is None
        or divergence.comes_from_shortening
        or (first and first.time < divergence.time)
    ):
        return None
    return divergence


def _aftermath(evidence: Evidence, since: float) -> list[str]:
    return [_OUT_OF_STEP, *(crash.id for crash in evidence.of(Crash) if crash.time >= since)]


@check("unused-parameters")
def unused_parameters(evidence: Evidence) -> Iterator[Finding]:
    """A backward pass leaves out parameters whose gradients DDP waits for."""
    latest = {(r.script_stage, r.rank, r.model): r for r in evidence.of(Unused)}
    for records in grouped((r for r in latest.values() if r.names), lambda r: r.model).values():
        names = list(dict.fromkeys(name for record in records for name in record.names))
        on_all = len(records) == evidence.ranks_run
        details = [("effect", "DDP never finishes averaging: the next step raises, or ranks hang")]
        details += [("on", numbered("rank", (r.rank for r in records)) + " only")] * (not on_all)
        finding = Finding(
            "error",
            f"{some(names)} {'get' if len(names) > 1 else 'gets'} no gradient",
            records[0].place,
            Fix(
                "If they are never used, remove them or freeze them before wrapping the model. If "
                "their use depends on the data, tell DDP, at some cost in speed.",
                "DistributedDataParallel(model, find_unused_parameters=True)",
            ),
            details,
            {"parameters": names},
            explains=_aftermath(evidence, min(record.time for record in records)),
        )
        yield naming_dealt_batch(evidence, finding, records[0].time, records[0].pid)


def _batches_by_rank(view: LoaderView) -> dict[int, int]:
    if view.facts.real_batches:
        return dict(enumerate(view.facts.real_batches))
    if len({count for _, count in view.facts.batches_seen}) > 1:
        return dict(view.facts.batches_seen)
    counts = {rank: facts.epoch_batches for rank, facts in view.ranks.items()}
    results = deliveries.own_cells(view) if view.facts.stream else []
    shortest = min((result.batches for result in results if result.exhausted), default=math.inf)
    for result in results:
        # A stream that has gone on past another's end is longer, wherever it may end.
        is_known = result.exhausted or result.batches > shortest
        counts[result.trial.rank] = result.batches if is_known else None
    return {rank: count for rank, count in counts.items() if count is not None}


@check("uneven-batches")
def uneven_batches(evidence: Evidence) -> Iterator[Finding]:
    """The ranks have different numbers of batches in a loop that makes collectives."""
    divergence = _divergence(evidence)
    for view in evidence.loaders if not evidence.of(Joined) else ():
        counts = _batches_by_rank(view)
        passes = [epoch for epoch in evidence.about(view, Epoch) if epoch.loop is not None]
        epoch = next((epoch for epoch in passes if epoch.has_collectives), None)
        if epoch is None or len(set(counts.values())) < 2:
            continue
        ranks = grouped(counts, counts.__getitem__)
        is_seen = divergence is not None and _left_a_loop(divergence)
        details = [
            ("batches", f"{count:,} on {numbered('rank', ranks[count])}")
            for count in sorted(ranks, reverse=True)[:4]
        ]
        details.append(("effect", "at the end of the epoch, the ranks with more wait for ever"))
        if view.facts.stream and not all(r.exhausted for r in deliveries.own_cells(view)):
            details.append(("or more", "the longer stream was not read to its end"))
        has_own_exit = epoch.loop_may_break and not is_seen
        details += [("but", "the loop has an exit of its own, which may see to it")] * has_own_exit
        yield Finding(
            "note" if has_own_exit else "error",
            f"{view.name} has {max(ranks):,} batches on one rank and {min(ranks):,} on another",
            epoch.loop,
            Fix(
                "Give every rank equally many samples, as DistributedSampler does by padding; or "
                "let the ranks that are done stand in for themselves.",
                f"with model.join():\n    for batch in {view.variable}:\n        ...",
            ),
            details,
            {"batches": {str(count): ranks[count] for count in ranks}},
            loader=view.name,
            explains=_aftermath(evidence, divergence.time) if divergence and is_seen else [],
        )


def _left_a_loop(divergence: Divergence) -> bool:
    """Whether one rank is still in a loop that another has left or begun anew."""
    calls = list(divergence.calls.values())
    return None in calls or len({tuple(call.loops) for call in calls if call}) > 1


def _own_conditions(evidence: Evidence, call: Collective) -> list[Frame]:
    """The `if`s that led to this call, and that no other rank has passed on its way to one."""
    others = {
        (frame.file, frame.line)
        for other in evidence.of(Collective)
        if other.rank != call.rank
        for frame in other.conditions
    }
    return [frame for frame in call.conditions if (frame.file, frame.line) not in others]


def _odd_one(divergence: Divergence, own: dict[int, list[Frame]]) -> Collective:
    """The call to point at: the rarer, and the one in a branch that the others did not take.

    Failing that, it is not the barrier that the others have gone on to.
    """
    calls = [call for call in divergence.calls.values() if call is not None]
    tally = Counter(call.signature for call in calls)

    def innocence(call: Collective) -> tuple[int, ...]:
        asks_rank = any(_ABOUT_RANKS.search(source_line(frame)) for frame in own[call.rank])
        is_in_training = call.automatic in ("gradients", "buffers")
        is_barrier = "barrier" in call.kind
        return tally[call.signature], not own[call.rank], not asks_rank, is_barrier, is_in_training

    return min(calls, key=innocence)


def _fix(divergence: Divergence, odd: Collective) -> tuple[str, Fix]:
    calls = list(divergence.calls.values())
    is_one_kind = all(call and call.kind == odd.kind for call in calls)
    if is_one_kind:
        layers = sorted({call.layer for call in calls if call})
        if len(layers) > 1 and all(layers):
            return f"the ranks call {odd.kind} in different layers: {listed(layers)}", _SAME_LAYERS
        if len({str((call.conditions, call.loops)) for call in calls if call}) == 1:
            advice = "Every rank must pass the same size, dtype, operation and root."
            if "gather" in odd.kind and len({call.elements for call in calls if call}) > 1:
                advice += (
                    " Gather the sizes first and pad to the largest, or use all_gather_object."
                )
            return f"the ranks call {odd.kind} with different arguments", Fix(advice)
    advice = _SAME_ORDER
    if odd.automatic == "buffers":
        advice = "A forward pass of DDP is a collective. To evaluate on one rank, use model.module."
    elif any(call and call.handling for call in calls):
        advice = "Repair the error that this rank is handling; the other ranks go on without it."
    elif odd.layer:
        advice = _SAME_LAYERS.summary
    call = f"this {odd.kind}" if is_one_kind else odd.kind
    return f"{numbered('rank', [odd.rank])} calls {call}, and the others do not", Fix(advice)


@check("collective-mismatch", is_symptom=True)
def collective_mismatch(evidence: Evidence) -> Iterator[Finding]:
    """The ranks make different collectives, or the same one with different sizes or types."""
    yield from live.findings(evidence, "collective-mismatch")
    divergence = _divergence(evidence)
    if _OUT_OF_STEP in evidence.explained:
        return
    if divergence is not None:
        own = {r: _own_conditions(evidence, c) for r, c in divergence.calls.items() if c}
        odd = _odd_one(divergence, own)
        title, fix = _fix(divergence, odd)
        sides = grouped(sorted(divergence.calls), lambda rank: call_text(divergence.calls[rank]))
        details = [(numbered("rank", ranks), text) for text, ranks in sides.items()]
        details += [("branch", f"{place_text(f)}: {source_line(f)}") for f in own[odd.rank][-1:]]
        if divergence.before is not None:
            agreed = counted(divergence.agreed, "collective")
            details.append(
                ("before", f"they agreed on {agreed}, up to {call_text(divergence.before)}")
            )
        finding = Finding(
            "error",
            title,
            odd.place,
            fix,
            [*details, _HANG],
            {"ranks": {str(r): call_text(c) for r, c in divergence.calls.items()}},
            explains=_aftermath(evidence, divergence.time),
        )
        began = min(call.time for call in divergence.calls.values() if call)
        yield naming_dealt_batch(evidence, finding, began, until=divergence.time)
    for deadlock in evidence.of(Deadlock)[:1]:
        waiting = CollectiveMatcher(evidence.records).waiting()
        stacks = dict(zip(deadlock.ranks, deadlock.stacks, strict=True))
        texts = {r: call_text(waiting[r]) if r in waiting else _where(s) for r, s in stacks.items()}
        title, place = "the ranks wait for each other in different calls", None
        fix = Fix("Make calls on different groups, and sends and receives, in an order that fits.")
        others = [stack[-1].file for rank, stack in stacks.items() if rank not in waiting]
        if len(waiting) == 1 and all("/distributed/" not in file for file in others):  # in DDP
            (odd,) = waiting.values()
            title, place = f"rank {odd.rank} calls {odd.kind}, and the others do not", odd.place
            fix = Fix(_SAME_ORDER)
        finding = Finding(
            "error",
            title,
            place or innermost_user_frame(stacks[min(stacks)]),
            fix,
            [*((f"rank {rank}", texts[rank]) for rank in sorted(texts)), _HANG],
            {"ranks": {str(rank): text for rank, text in texts.items()}},
        )
        yield naming_dealt_batch(evidence, finding, deadlock.time)


def _where(stack: list[Frame]) -> str:
    place = innermost_user_frame(stack)
    return stack[-1].function + at(place)
