"""Failures that a job meets only after it has trained for a while, or when it resumes."""

from __future__ import annotations

import signal
from collections.abc import Iterator

from ddpdoctor.evidence.collective_matcher import CollectiveMatcher
from ddpdoctor.evidence.job import Crash, DiedInShutdown, JobEnded
from ddpdoctor.evidence.rehearsal import Deadlock, FileUse, LoopEnded, Reached, Stepped
from ddpdoctor.evidence.view import Evidence
from ddpdoctor.finding import Finding, Fix, check
from ddpdoctor.paths import place_text, shown
from ddpdoctor.summary.resuming import resumed_from, resuming_crash

from .common import cause_of, failure_evidence, message_text, stack_details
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
        yield with_cause(finding, failure)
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


def _hang_on_resuming(evidence: Evidence) -> Iterator[Finding]:
    for end in evidence.side_run("resume"):
        if isinstance(end, JobEnded) and end.how == "idle" and end.place:
            yield Finding(
                "error",
                "run again on the files that it wrote, the job waits and never gets to a step",
                end.place,
                Fix(
                    "The first run did not wait here. Have it write what this line waits for, or "
                    "bound the wait. If the wait is only long, raise --sample-timeout."
                ),
                [("seen", evidence.why_side_run_stopped("resume"))],
            )


@check("resume-failure")
def resume_failure(evidence: Evidence) -> Iterator[Finding]:
    """The script fails or hangs when it is run again on the checkpoint that it wrote."""
    read, crash = resumed_from(evidence), resuming_crash(evidence)
    yield from _hang_on_resuming(evidence)
    if read is None:
        return
    writes = [use for use in evidence.of(FileUse) if use.is_write and use.path == read.path]
    details = [("saved at", place_text(use.place)) for use in writes[-1:] if use.place]
    title = f"the job cannot resume from {shown(read.path)}"
    records = evidence.side_run("resume")
    divergence = CollectiveMatcher(records).divergence
    if (divergence and not divergence.comes_from_shortening) or any(
        isinstance(r, Deadlock) for r in records
    ):
        details.append(("seen", "after loading it, the ranks make different collectives"))
        fix = Fix("Every rank must restore the same epoch and step. Load it on all of them.")
        yield Finding("error", title, read.place, fix, details)
    elif crash is not None and crash.id not in evidence.explained:
        failure = crash.failure
        finding = Finding(
            "error",
            title,
            failure.place or read.place,
            Fix("Make what is saved and what is loaded agree, before a pre-emption needs it."),
            [("error", message_text(failure)), *details, *stack_details(failure.frames)],
            {**failure_evidence(failure), "checkpoint": shown(read.path)},
            simulated=failure.simulated,
        )
        yield with_cause(finding, failure)
