"""What one rank of the real job needs on its device, and what its checkpoints need on disk."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from ..evidence.base import Record
from ..evidence.devices import Accelerator, is_real_device
from ..evidence.full_size import (
    PARTS,
    Checkpoints,
    DeviceFilling,
    DeviceLimit,
    MemoryKept,
    MemoryPeak,
    needs_the_same,
)
from ..evidence.job import Launched, NotExamined
from ..evidence.units import counted, size_text
from ..evidence.view import Evidence
from ..paths import at, place_text, shown

_PHASES = {"training": "in training", "validation": "in validation", "other": "outside the model"}
_CHECKPOINTS_SHOWN = 4


@dataclass
class Forecast:
    peak: MemoryPeak
    # The highest of each phase.
    peaks: list[MemoryPeak]
    kept: list[MemoryKept]
    # These were still growing, but the job trims them at some length.
    windows: list[MemoryKept]
    limit: DeviceLimit | None
    # It was measured with as many ranks as the real job has, or their number makes no difference.
    holds_for_real_size: bool
    covers_whole_job: bool

    @property
    def growth(self) -> int:
        """What comes on top of the peak that was seen, by the end of the loops that keep memory."""
        ends = [kept.peak_at(kept.turns) for kept in self.kept if kept.turns and kept.is_confirmed]
        return max([self.peak.size, *ends]) - self.peak.size

    @property
    def size(self) -> int:
        return self.peak.size + self.growth

    @property
    def parts(self) -> dict[str, int]:
        parts = self.peak.parts
        return {**parts, "activations": parts["activations"] + self.growth}


def of(evidence: Evidence) -> Forecast | None:
    records, at_real_size = evidence.records, evidence.side_run("real-size")
    is_same = needs_the_same(records, at_real_size)
    has_own = any(peak.phase == "training" for peak in _peaks(at_real_size)) and not is_same
    records = evidence.side_run("forecast") or (at_real_size if has_own else records)
    peaks = sorted(_peaks(records), key=lambda peak: peak.size)
    if not peaks:
        return None
    if is_same:
        peaks = [replace(peak, world_size=evidence.world_size) for peak in peaks]
    kept = {(r.rank, r.loop): r for r in records if isinstance(r, MemoryKept)}
    limit = next(iter(evidence.of(DeviceLimit)), None)
    is_size_known = all(launch.is_size_known for launch in evidence.of(Launched))
    return Forecast(
        peaks[-1],
        list({peak.phase: peak for peak in peaks}.values()),
        [
            record
            for record in kept.values()
            if record.per_turn and not _may_be_window(record, limit)
        ],
        [record for record in kept.values() if record.per_turn and _may_be_window(record, limit)],
        limit,
        is_same or (is_size_known and peaks[-1].world_size >= evidence.world_size),
        records is not at_real_size,
    )


def _may_be_window(kept: MemoryKept, limit: DeviceLimit | None) -> bool:
    return kept.is_trimmed and not (limit and kept.peak > limit.size)


def _peaks(records: list[Record]) -> list[MemoryPeak]:
    return [record for record in records if isinstance(record, MemoryPeak)]


def parts_text(parts: dict[str, int]) -> str:
    largest_first = sorted(parts.items(), key=lambda item: -item[1])
    return ", ".join(f"{name} {size_text(size)}" for name, size in largest_first if size)


def moment_text(peak: MemoryPeak) -> str:
    batch = f" on a batch of {' and '.join(map(str, peak.batch))}" if peak.batch else ""
    ranks = f", as one of {peak.world_size} ranks" if peak.world_size > 1 else ""
    return f"{_PHASES[peak.phase]}{batch}{ranks}"


def checkpoints_text(family: Checkpoints) -> str:
    if family.count is None:
        kept = "one more with each save"
    else:
        kept = (
            "up to " * family.may_be_fewer
            + f"{family.count:,} kept"
            + f", {size_text(family.total)} in all" * (family.count > 1)
        )
    return f"{shown(family.name)}: {size_text(family.size)}, {kept}"


def lines(evidence: Evidence) -> Iterator[tuple[str, str]]:
    if (forecast := of(evidence)) is not None:
        peak, limit = forecast.peak, forecast.limit
        text = size_text(forecast.size) + (f" of {size_text(limit.size)}" if limit else "")
        text += f" at the peak, {moment_text(peak)}"
        text += f" ({place_text(peak.place)})" if peak.place else ""
        text += f"\n{parts_text(forecast.parts)}"
        text += f"\nwithout {' and '.join(peak.savers)}, which may save some" * bool(peak.savers)
        for kept in forecast.kept[:1]:
            where = at(kept.place)
            text += f"\n{size_text(kept.per_turn)} more is kept with each turn{where}"
        yield "memory", text
    families = sorted(evidence.of(Checkpoints), key=lambda family: -family.total)
    if families:
        more = families[_CHECKPOINTS_SHOWN:]
        rest = [f"and {counted(len(more), 'smaller one')}"] * bool(more)
        yield "saved", "\n".join([*map(checkpoints_text, families[:_CHECKPOINTS_SHOWN]), *rest])


def ran_on_real_device(evidence: Evidence) -> bool:
    return is_real_device(evidence.of(Accelerator))


def gaps(evidence: Evidence) -> Iterator[NotExamined]:
    forecast, limits = of(evidence), evidence.of(DeviceLimit)
    if forecast is None:
        why = "the job put nothing on the stand-in accelerator"
        if ran_on_real_device(evidence):
            why = "it ran on a real device, and not to its end on the stand-in"
        if any(limit.is_given for limit in limits):
            yield NotExamined("whether the job fits into --gpu-memory", why, blocking=True)
        for filling in evidence.of(DeviceFilling):
            if any(filling.total > limit.size for limit in limits):
                where = at(filling.place)
                what = f"whether the loop{where} fills the device"
                rise = f"it holds {size_text(filling.per_turn)} more with each turn"
                yield NotExamined(what, f"{rise}; {why}", blocking=True)
        return
    for window in forecast.windows:
        why = f"it grew by {size_text(window.per_turn)} a turn, and had not yet been trimmed"
        yield NotExamined(f"the device memory that {window.holder} comes to hold", why)
    if not forecast.covers_whole_job:
        what = f"device memory in validation and saving, on {evidence.world_size} ranks"
        why = "only two steps ran at that size" + "; --gpu-memory runs the rest" * (not limits)
        yield NotExamined(what, why)
    if limits and not forecast.holds_for_real_size:
        why = f"it was measured on {forecast.peak.world_size}; give the launch line"
        yield NotExamined("device memory with the real number of ranks", why)


def as_data(evidence: Evidence) -> dict[str, Any] | None:
    forecast = of(evidence)
    if forecast is None:
        return None
    peak = forecast.peak
    return {
        "peak_bytes": forecast.size,
        "parts": forecast.parts,
        "phase": peak.phase,
        "location": peak.place and {"file": shown(peak.place.file), "line": peak.place.line},
        "batch_shapes": peak.batch,
        "world_size": peak.world_size,
        "limit_bytes": forecast.limit and forecast.limit.size,
        "course": [dict(zip(PARTS, moment, strict=True)) for moment in peak.course],
    }
