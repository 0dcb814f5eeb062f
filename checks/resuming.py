"""What goes wrong when a job is run again on the checkpoint that it wrote."""

from __future__ import annotations

import re
from collections.abc import Iterator

from ddpdoctor.evidence.base import Failure
from ddpdoctor.evidence.collective_matcher import CollectiveMatcher
from ddpdoctor.evidence.job import JobEnded
from ddpdoctor.evidence.rehearsal import Deadlock, FileUse
from ddpdoctor.evidence.resuming import Contents
from ddpdoctor.evidence.view import Evidence
from ddpdoctor.finding import Finding, Fix, check
from ddpdoctor.paths import place_text, shown
from ddpdoctor.summary.resuming import (
    compared,
    crash_on_the_way,
    doubt,
    resumed_from,
    resumed_with,
    resuming_crash,
)

from .common import failure_evidence, listed, message_text, stack_details
from .known_errors import with_cause

_NAMED = 4
_KEYS = re.compile(r"(Missing|Unexpected) key\(s\) in state_dict: (.*)")
_TO_RESTORE = {
    "weights": "every model's state_dict(), loaded with strict=True",
    "optimizer state": "optimizer.state_dict(), on every rank",
    "learning rate": "scheduler.state_dict(), taken after its step",
    "scaler": "scaler.state_dict()",
    "step count": "the next epoch and step",
    "data": "the random generators' states, or the number of batches to skip",
}


def _circumstances(evidence: Evidence, read: FileUse) -> list[tuple[str, str]]:
    used = resumed_with(evidence)
    writes = [use for use in evidence.of(FileUse) if use.is_write and use.path == read.path]
    writes = [use for use in writes if used.kept_at is None or use.time < used.kept_at]
    details = [("saved at", place_text(use.place)) for use in writes[-1:] if use.place]
    return details + [("run with", used.text)] * bool(used.text)


def _exact_fix(evidence: Evidence, read: FileUse, failure: Failure, general: str) -> str:
    """Where what the job saved, or the error, says which object or key it is."""
    saves = evidence.of(Contents)
    saves = [each for each in saves if each.path == read.path] or saves
    objects = {kind: path for each in saves for kind, path in each.objects.items()}
    if failure.type == "UnpicklingError" and "eights_only" in failure.message and objects:
        named = listed(f"{path} ({kind})" for kind, path in list(objects.items())[:_NAMED])
        return (
            f"Save plain data in the place of {named}: a dict, list, str, number or tensor. Or, "
            "for files of your own, load with weights_only=False."
        )
    keys = next((each.keys for each in reversed(saves) if each.keys), [])
    if failure.type == "KeyError" and keys and failure.message.strip("'") not in keys:
        held = ", ".join(map(repr, keys[: 2 * _NAMED])) + ", ..." * (len(keys) > 2 * _NAMED)
        return f"Save {failure.message} too, or load it by its right name. The file has {held}."
    first = {
        kind: names.split(",")[0].rstrip(". ") for kind, names in _KEYS.findall(failure.message)
    }
    wanted, held = first.get("Missing", ""), first.get("Unexpected", "")
    if wanted and held:
        return f"The model wants {wanted}, and the file has {held}. {general}"
    if wanted or held:
        return f"Only the {'model' if wanted else 'file'} has {wanted or held}. {general}"
    return general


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


def _crash_on_the_way(evidence: Evidence) -> Iterator[Finding]:
    if (crash := crash_on_the_way(evidence)) is not None:
        failure, used = crash.failure, resumed_with(evidence).text
        details = [("error", message_text(failure)), *[("run with", used)] * bool(used)]
        details.append(("but", "it had read no checkpoint yet, so it may not have been resuming"))
        yield Finding(
            "warning",
            f"run again on the files that it wrote, the job fails with {failure.type}",
            failure.place,
            Fix("The first run got past this. Correct it before a pre-emption restarts the job."),
            details + stack_details(failure.frames),
            failure_evidence(failure),
        )


@check("resume-failure")
def resume_failure(evidence: Evidence) -> Iterator[Finding]:
    """The script fails or hangs when it is run again on the checkpoint that it wrote."""
    read, crash = resumed_from(evidence), resuming_crash(evidence)
    yield from _hang_on_resuming(evidence)
    yield from _crash_on_the_way(evidence)
    if read is None:
        return
    details, used = _circumstances(evidence, read), resumed_with(evidence)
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
        if used.how == "call" or (used.how == "option" and used.kept_at is None):
            finding.severity = "warning"
            why = "the job saved this file after its last step, so it may not be meant for resuming"
            why = "the script does not resume by itself" if used.how == "call" else why
            finding.details.append(("but", why))
        with_cause(finding, failure)
        finding.fix.summary = _exact_fix(evidence, read, failure, finding.fix.summary)
        yield finding


@check("resume-differs")
def resume_differs(evidence: Evidence) -> Iterator[Finding]:
    """Run again on its checkpoint, the job does not go on as the unbroken run did: it has lost its
    weights, optimizer state, learning rate, scaler, step count or place in the data."""
    read, found = resumed_from(evidence), compared(evidence)
    lost = [one for one in found if one.outcome == "lost"]
    differing = lost + [one for one in found if one.outcome == "other"]
    if read is None or not differing:
        return
    topics = list(dict.fromkeys(one.topic for one in lost or differing))
    what = listed("place in the data" if topic == "data" else topic for topic in topics)
    details = [(str(one.topic), one.text) for one in differing]
    details += [("checkpoint", shown(read.path)), *_circumstances(evidence, read)]
    details += [("but", reason)] if (reason := doubt(evidence)) else []
    yield Finding(
        "warning" if lost and not reason else "note",
        f"the resumed job {'has lost' if lost else 'differs in'} its {what}",
        read.place,
        Fix(f"Save and restore {'; and '.join(_TO_RESTORE[topic] for topic in topics)}."),
        details,
        {
            "checkpoint": shown(read.path),
            "lost": list(dict.fromkeys(one.topic for one in lost)),
            "same": [one.topic for one in found if one.outcome == "same"],
        },
    )
