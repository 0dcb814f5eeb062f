"""Name the cause of a crash whose error is one that the pages know."""

from __future__ import annotations

import functools
from collections.abc import Iterator

from ddpdoctor.evidence.base import Failure
from ddpdoctor.evidence.job import Crash
from ddpdoctor.finding import Finding, Fix
from ddpdoctor.knowledge import Knowledge, Recognised
from ddpdoctor.paths import source_line

from .common import cause_of, failure_evidence, message_text, stack_details
from .page_files import pages

_knowledge = functools.cache(lambda: Knowledge(pages()))


def _recognise(failure: Failure) -> Recognised | None:
    code = [*(frame.function for frame in failure.frames), source_line(failure.place)]
    return _knowledge().recognise(f"{failure.type}: {failure.message}", "\n".join(code))


def with_cause(finding: Finding, failure: Failure) -> Finding:
    """Where the error is a known one, its cause and fix take the place of the general advice."""
    known = _recognise(failure)
    if known is not None:
        label = "may be" if known.error.is_hint else "cause"
        finding.details.append((label, known.error.cause))
        finding.details += [("confirm", known.error.confirm)] * bool(known.error.confirm)
        finding.fix = Fix(known.error.fix)
    return finding


def crash_finding(crash: Crash, title: str) -> Finding:
    failure = crash.failure
    finding = Finding(
        "error" if crash.main else "warning",
        title,
        failure.place,
        Fix("Correct this error first: the job would stop here too."),
        [("error", message_text(failure)), *stack_details(failure.frames)],
        failure_evidence(failure),
        simulated=failure.simulated,
        cause=cause_of(failure),
        explains=[crash.id],
    )
    return with_cause(finding, failure)


def crashes_of(crashes: list[Crash], name: str, title: str) -> Iterator[Finding]:
    """Those whose error is a known one of the check of this name."""
    for crash in crashes:
        known = _recognise(crash.failure)
        if known is not None and known.check == name and not known.error.is_hint:
            yield crash_finding(crash, title)
