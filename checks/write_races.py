"""Files that several ranks use at the same time."""

from __future__ import annotations

from collections.abc import Iterator

from ddpdoctor.evidence.rehearsal import (
    Collective,
    FileUse,
)
from ddpdoctor.evidence.units import numbered
from ddpdoctor.evidence.view import Evidence
from ddpdoctor.finding import Finding, Fix, Severity, check
from ddpdoctor.paths import place_text, shown

from .common import grouped


@check("rank-write-race")
def rank_write_race(evidence: Evidence) -> Iterator[Finding]:
    """Several ranks write one file, or one reads it while another writes, with no collective in
    between and no file lock."""
    # With one rank on each node, the file may be on each node's own disk.
    is_apart = evidence.names_nodes and evidence.ranks_per_node == 1
    severity: Severity = "note" if is_apart else "warning"
    exposed = (use for use in evidence.of(FileUse) if not use.is_atomic)
    uses = grouped(exposed, lambda use: (use.path, use.script_stage, use.synchronised))
    for (path, *_), together in uses.items() if evidence.of(Collective) else ():
        writers = {use.rank: use for use in together if use.is_write}
        readers = [use for use in together if not use.is_write and use.rank not in writers]
        first = next(iter(writers.values()), None)
        if first is not None and len(writers) > 1:
            yield Finding(
                severity,
                f"{numbered('rank', writers)} write {shown(path)} at the same time",
                first.place,
                Fix(
                    "Write it from one rank, or put the rank into its name.",
                    "if dist.get_rank() == 0:\n    ...\ndist.barrier()",
                ),
                [("effect", "their writes interleave now and then, and the file is damaged")],
                {"file": shown(path), "ranks": sorted(writers)},
                cause=str(first.place or path),
            )
        elif first is not None and readers:
            yield Finding(
                "warning",
                f"rank {readers[0].rank} reads {shown(path)} while rank {first.rank} writes it",
                readers[0].place,
                Fix("Call dist.barrier() between the write and the read."),
                [("written", f"at {place_text(first.place)}")] if first.place else [],
                {"file": shown(path)},
                cause=str(readers[0].place or path),
                explains=[c.id for c in evidence.crashes if c.failure.place == readers[0].place],
            )
