"""Name the batch that a rehearsal had brought forward when something went wrong."""

from __future__ import annotations

from ddpdoctor.evidence.rehearsal import LoopEnded, Reached
from ddpdoctor.evidence.view import Evidence
from ddpdoctor.finding import Finding
from ddpdoctor.summary import extremes

from .sample_findings import entry_of


def naming_dealt_batch(
    evidence: Evidence, finding: Finding, when: float, pid: int | None = None, until: float = 0.0
) -> Finding:
    """If one was in use at that moment, or between it and `until`; in this process, or in any."""
    moved_on = [*evidence.of(Reached), *(e for e in evidence.of(LoopEnded) if e.trained)]
    for dealt, ending in extremes.trials(evidence):
        ends = [r.time for r in moved_on if r.pid == dealt.pid and r.time > dealt.time]
        is_over = min([*ends, *([ending.time] if ending else [])], default=when) < when
        if dealt.time <= max(when, until) and not is_over and pid in (None, dealt.pid):
            text = extremes.batch_text(dealt, evidence)
            finding.details.append(("batch", f"one that the job draws in its epoch: {text}"))
            finding.samples = [entry_of(sample) for sample in dealt.samples]
            finding.evidence["batch"] = dealt.text
            break
    return finding
