"""Failures that a job meets only after it has trained for a while."""

from __future__ import annotations

import signal
from collections.abc import Iterator

from ddpdoctor.evidence.job import Crash, DiedInShutdown
from ddpdoctor.evidence.rehearsal import LoopEnded, Reached, Stepped
from ddpdoctor.evidence.training import SchedulerRunsOut
from ddpdoctor.evidence.view import Evidence
from ddpdoctor.finding import Finding, Fix, check
from ddpdoctor.paths import place_text

from .common import cause_of, failure_evidence, message_text, stack_details
from .dealt import naming_dealt_batch
from .known_errors import with_cause


def _moment(evidence: Evidence, crash: Crash) -> tuple[str, Reached | None]:
    """A phrase for when the real job would crash, and the late branch that led there, if any.

    The phrase is empty if the crash came before any training.
    """
    before = [r for r in evidence.records if r.pid == crash.pid and r.time <= crash.time]
    steps = sum(isinstance(record, Stepped) for record in before)
    if evidence.is_launcher(crash.pid) and any(s.time < crash.time for s in evidence.of(Stepped)):
        return "after its ranks have trained", None
    for record in reversed(before):
        if isinstance(record, Reached):
            return f"when {record.counter} is {record.at}", record
        if isinstance(record, LoopEnded) and record.trained:
            what = "its last epoch" if record.over_epochs else "its training loop"
            return f"after {what} at {place_text(record.place)}", None
        if isinstance(record, Stepped):
            break
    jump = next((r for r in reversed(before) if isinstance(r, Reached)), None)
    if jump is not None and jump.at > steps:
        return f"once {jump.counter} has reached {jump.at}", jump
    return f"after step {steps}" if steps else "", None


@check("late-crash", is_symptom=True)
def late_crash(evidence: Evidence) -> Iterator[Finding]:
    """The job fails after it has begun to train: in a branch that first runs at step N, at the end
    of an epoch, or after its last."""
    for crash in evidence.open_crashes():
        when, branch = _moment(evidence, crash)
        if not crash.main or not (when or "shortening" in crash.suspects) or crash.kind == "stdin":
            continue
        failure = crash.failure
        who = f"rank {crash.rank}" if evidence.is_one_of_ranks(crash.pid) else "the job"
        details = [("error", message_text(failure))]
        details += [("branch", place_text(branch.place))] if branch else []
        if "shortening" in crash.suspects:
            details.append(("but", "it concerns what a shortened loop fills, so may be our doing"))
        finding = Finding(
            "warning" if "shortening" in crash.suspects else "error",
            f"{who} fails with {failure.type} {when}".strip(),
            failure.place,
            Fix("Correct this error now: the job would train until then, and stop."),
            details + stack_details(failure.frames),
            {**failure_evidence(failure), "step": branch.at if branch else None},
            simulated=failure.simulated,
            cause=cause_of(failure),
            explains=[crash.id],
        )
        yield naming_dealt_batch(evidence, with_cause(finding, failure), crash.time, crash.pid)
    yield from _schedulers_that_run_out(evidence)
    yield from _crashes_in_shutdown(evidence)


def _crashes_in_shutdown(evidence: Evidence) -> Iterator[Finding]:
    for number in sorted({death.number for death in evidence.of(DiedInShutdown)}):
        details = [
            ("effect", "training is complete, but launchers and schedulers see a failed job")
        ]
        # A library's thread that the shutdown overtakes aborts the process. One run cannot tell
        # that matter of timing from an abort that the script causes.
        may_be_chance = number == signal.SIGABRT
        if may_be_chance:
            details.append(("but", "libraries' threads do this by chance in healthy jobs too"))
        yield Finding(
            "note" if may_be_chance else "warning",
            f"the script ends, and {signal.Signals(number).name} kills it as Python shuts down",
            None,
            Fix("Stop your threads and close native objects before the script ends."),
            details,
        )


def _schedulers_that_run_out(evidence: Evidence) -> Iterator[Finding]:
    met = [frame for crash in evidence.crashes for frame in crash.failure.frames]
    for end in {str(end.place): end for end in evidence.of(SchedulerRunsOut)}.values():
        if end.place in met:
            continue
        details = [
            ("error", end.error),
            ("seen", f"it was stepped ahead in a fork; the job calls it {end.calls:,} times"),
        ]
        details += [("built at", place_text(end.built_at))] if end.built_at else []
        if not end.is_certain:
            details.append(("but", "the job may leave its loop earlier, or have fewer batches"))
        yield Finding(
            "error" if end.is_certain else "warning",
            f"{end.scheduler} will fail at step {end.call:,} of {end.calls:,}",
            end.place,
            Fix(f"Build it for all {end.calls:,} steps, or call it once for each that it counts."),
            details,
            {"step": end.call, "steps": end.calls, "message": end.error},
        )
