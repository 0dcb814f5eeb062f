"""Name the late branches that a rehearsal did not reach."""

from __future__ import annotations

from collections.abc import Iterator

from ..evidence.job import NotExamined
from ..evidence.rehearsal import Branches, Periodic, Reached
from ..evidence.view import Evidence
from ..paths import place_text


def late_branches(evidence: Evidence) -> Iterator[NotExamined]:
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
        yield NotExamined(what, "past their start, the shortened loops never met the condition")
