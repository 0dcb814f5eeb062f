"""Hold the forecast of a rank's device memory against what its device has."""

from __future__ import annotations

from collections.abc import Iterator

from ddpdoctor.evidence.full_size import HORIZON, DeviceLimit, MemoryKept, MemoryPeak
from ddpdoctor.evidence.rehearsal import Periodic, Reached
from ddpdoctor.evidence.units import size_text
from ddpdoctor.evidence.view import Evidence
from ddpdoctor.finding import Finding, Fix, check
from ddpdoctor.summary import forecast
from ddpdoctor.summary.forecast import Forecast

from . import memory_savings
from .known_errors import crashes_of
from .memory_savings import with_overhead

# The share of the activations that is taken to remain, whatever the kernels.
_LEAST_ACTIVATIONS = 0.25


def _limit_text(limit: DeviceLimit) -> tuple[str, str]:
    return "limit", f"{size_text(limit.size)} ({limit.source})"


def _of_peak(evidence: Evidence, seen: Forecast, peak: MemoryPeak, limit: DeviceLimit) -> Finding:
    details = [
        ("peak", forecast.moment_text(peak)),
        ("parts", forecast.parts_text(peak.parts)),
        _limit_text(limit),
    ]
    is_over = peak.size > limit.size
    title = f"a rank needs {size_text(peak.size)}, and its device has {size_text(limit.size)}"
    if not is_over:
        title += ", which leaves too little for the allocator"
        needed = size_text(with_overhead(peak.size, limit.size))
        details.append(("overhead", f"with it, about {needed}"))
    # More ranks may each get a smaller batch or shard, and better kernels keep fewer activations.
    share = _LEAST_ACTIVATIONS if seen.holds_for_real_size else 0
    least = max(sum(moment[:3]) + share * moment[3] for moment in peak.course)
    is_over_anyway = not peak.is_sharded and least > limit.size
    doubts = [f"{saver} did not run here, and may save memory" for saver in peak.savers]
    if not seen.holds_for_real_size:
        doubts.append("the real job may have more ranks, and give each of them less")
    is_certain = is_over_anyway or not doubts
    details += [("but", "; ".join(doubts))] * (not is_certain)
    return Finding(
        "error" if is_over and is_certain else "warning",
        title,
        peak.place,
        Fix(memory_savings.advice(peak, limit.size, evidence.world_size)),
        details,
        {"peak_bytes": peak.size, "limit_bytes": limit.size, "parts": peak.parts},
        simulated=True,
        cause="peak",
        weight=1 + peak.size / limit.size,
    )


def _may_let_go(evidence: Evidence, kept: MemoryKept) -> bool:
    """In a branch of the loop that the rehearsal did not get to."""
    reached = {record.site for record in evidence.of(Reached)}
    return any(t.loop == kept.loop and t.site not in reached for t in evidence.of(Periodic))


def _of_kept(evidence: Evidence, kept: MemoryKept, limit: DeviceLimit) -> Iterator[Finding]:
    turns, turn = kept.turns or HORIZON, kept.turn_beyond(limit.size)
    if turn < 2 or with_overhead(kept.peak_at(turns), limit.size) <= limit.size:
        return  # if the first turn is too much, that is not for what it keeps
    unit = "epoch" if kept.is_over_epochs else "step" if kept.trains else "batch"
    is_seen = turn <= kept.turns_seen
    is_certain = kept.is_confirmed and bool(kept.turns) and not _may_let_go(evidence, kept)
    when = f"at {unit} {turn:,}" if turn <= turns else f"near {unit} {turns:,}"
    details = [("holder", kept.holder)] * bool(kept.holder)
    if kept.turns:
        details.append(("needs", f"{size_text(kept.peak_at(turns))} by {unit} {turns:,}"))
    details.append(_limit_text(limit))
    if not (is_seen or is_certain):
        details.append(("but", f"only {kept.turns_seen} ran, and the job may let go of it later"))
    yield Finding(
        "error" if is_seen or (is_certain and turn <= turns) else "warning",
        f"{size_text(kept.per_turn)} more stays on the device with each {unit}; it is full {when}",
        kept.place,
        Fix(
            "Keep numbers, or move results to the host: .item(), or .detach().cpu(). Validate "
            "under torch.no_grad(), or each result keeps its activations too."
        ),
        details,
        {"bytes_per_turn": kept.per_turn, "step": turn, "limit_bytes": limit.size},
        simulated=True,
        cause=str(kept.place),
        weight=2,
    )


@check("device-memory")
def device_memory(evidence: Evidence) -> Iterator[Finding]:
    """The job needs more memory than its device has: at its peak, or by what a loop keeps."""
    yield from crashes_of(evidence.open_crashes(), "device-memory", "the device runs out of memory")
    seen = forecast.of(evidence)
    if seen is None or seen.limit is None:
        return
    piles = [(kept, f) for kept in seen.kept for f in _of_kept(evidence, kept, seen.limit)]
    yield from (finding for _, finding in piles)
    # What a loop has piled up by its end may still be held in any later phase.
    piled = max((kept.per_turn * kept.turns_seen for kept, _ in piles), default=0)
    if forecast.ran_on_real_device(evidence) and not seen.limit.is_given:
        return  # the device itself has taken each peak
    for peak in seen.peaks:
        if with_overhead(peak.size - piled, seen.limit.size) > seen.limit.size:
            yield _of_peak(evidence, seen, peak, seen.limit)
