"""Hold the checkpoints that the real job keeps against the free space."""

from __future__ import annotations

from collections.abc import Iterator

from ddpdoctor.evidence.full_size import Checkpoints
from ddpdoctor.evidence.units import size_text
from ddpdoctor.evidence.view import Evidence
from ddpdoctor.finding import Finding, Fix, check
from ddpdoctor.summary.forecast import checkpoints_text

from .common import grouped


@check("disk-too-small")
def disk_too_small(evidence: Evidence) -> Iterator[Finding]:
    """The checkpoints that the job keeps take more than is free where it writes them."""
    for families in grouped(evidence.of(Checkpoints), lambda family: family.disk).values():
        families.sort(key=lambda family: -family.total)
        largest, total = families[0], sum(family.total for family in families)
        if total <= largest.free:
            continue
        certain = sum(family.size if family.may_be_fewer else family.total for family in families)
        but = [("but", "it has a line that deletes files, and may come to that later")]
        room = largest.free // sum(family.size for family in families)
        advice = (
            f"Keep only the latest {room:,} or fewer, save less often, or write"
            if room > 1
            else "Write"
        )
        yield Finding(
            "warning" if certain > largest.free else "note",
            f"its checkpoints take {size_text(total)}, and {size_text(largest.free)} is free here",
            largest.place,
            Fix(f"{advice} them to a larger disk."),
            [
                ("saved", "\n".join(map(checkpoints_text, families[:3]))),
                *but * (certain <= largest.free),
            ],
            {"needed_bytes": total, "free_bytes": largest.free, "count": largest.count},
        )
