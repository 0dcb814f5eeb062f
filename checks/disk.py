"""Hold the checkpoints that the real job keeps against the free space."""

from __future__ import annotations

from collections.abc import Iterator

from ddpdoctor.evidence.devices import Accelerator
from ddpdoctor.evidence.full_size import Checkpoints
from ddpdoctor.evidence.units import size_text
from ddpdoctor.evidence.view import Evidence
from ddpdoctor.finding import Finding, Fix, check
from ddpdoctor.summary.forecast import checkpoints_text

from .common import grouped

# Where the real job's disk is unknown, more than this is still worth a warning.
_USUAL_DISK = 1 << 40


@check("disk-too-small")
def disk_too_small(evidence: Evidence) -> Iterator[Finding]:
    """The checkpoints that the job keeps take more than is free where it writes them."""
    devices = evidence.of(Accelerator)
    runs_elsewhere = any(d.initialised for d in devices) and all(d.simulated for d in devices)
    for families in grouped(evidence.of(Checkpoints), lambda family: family.disk).values():
        families.sort(key=lambda family: -family.total)
        largest, total = families[0], sum(family.total for family in families)
        if total <= largest.free:
            continue
        certain = sum(family.size if family.may_be_fewer else family.total for family in families)
        doubt = ""
        if certain <= largest.free:
            doubt = "it has a line that deletes files, and may come to that later"
        elif runs_elsewhere and largest.is_root_disk and certain <= _USUAL_DISK:
            doubt = "it uses devices that this machine lacks, so it will write to another's disk"
        room = largest.free // sum(family.size for family in families)
        advice = (
            f"Keep only the latest {room:,} or fewer, save less often, or write"
            if room > 1
            else "Write"
        )
        yield Finding(
            "note" if doubt else "warning",
            f"its checkpoints take {size_text(total)}, and {size_text(largest.free)} is free here",
            largest.place,
            Fix(f"{advice} them to a larger disk."),
            [
                ("saved", "\n".join(map(checkpoints_text, families[:3]))),
                *[("but", doubt)] * bool(doubt),
            ],
            {"needed_bytes": total, "free_bytes": largest.free, "count": largest.count},
        )
