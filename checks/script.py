"""The script itself fails, before or apart from any loader."""

from __future__ import annotations

import re
from collections.abc import Iterator

from ddpdoctor.evidence.base import Failure
from ddpdoctor.evidence.devices import OnlyWithSeveralDevices
from ddpdoctor.evidence.job import Crash
from ddpdoctor.evidence.messages import NATIVE_FRAME, abridged
from ddpdoctor.evidence.view import Evidence
from ddpdoctor.finding import Finding, Fix, check

from .common import cause_of, failure_evidence, message_text, stack_details
from .dealt import naming_dealt_batch
from .known_errors import with_cause

_TAIL_LINES = 8
_TRACEBACK = re.compile(r"^(\[rank\d+\]: )?(Traceback \(most recent|Fatal Python error)", re.M)
# What the C++ runtime prints of an exception that nothing caught.
_UNCAUGHT = re.compile(r"terminate called after throwing an instance of '(.+)'\s+what\(\): +(.+)")


@check("script-crash", is_symptom=True)
def script_crash(evidence: Evidence) -> Iterator[Finding]:
    """The script raises, exits with an error or is killed before its first training step."""
    for crash in evidence.open_crashes():
        if crash.kind == "stdin":
            continue
        failure = crash.failure
        who = "the script" if crash.main else "a thread" if crash.kind == "thread" else "a process"
        who += "" if crash.main else " that the script started"
        if crash.main and evidence.is_one_of_ranks(crash.pid):
            who = f"rank {crash.rank}"
        verb = {"signal": "is killed by", "exit": "gives up with"}.get(crash.kind, "fails with")
        details = stack_details(failure.frames)
        if len(failure.headline) > 120 or "\n" in failure.message.strip():
            details.insert(0, ("error", message_text(failure)))
        thrown = _thrown_in_native_code(evidence.end.output, crash)
        tail = "" if thrown else _tail(evidence.end.output, crash)
        details += [("thrown", thrown.headline)] if thrown else []
        details += [("output", tail)] if tail else []
        finding = Finding(
            "error" if crash.main else "warning",
            f"{who} {verb} {abridged(failure.headline, 120)}",
            failure.place,
            _fix(crash),
            details,
            {**failure_evidence(failure), "output": evidence.end.output[-4000:]},
            cause=cause_of(failure),
            explains=[crash.id],
            simulated=failure.simulated,
        )
        finding = with_cause(finding, thrown or failure)
        yield naming_dealt_batch(evidence, finding, crash.time, crash.pid)
    for seen in evidence.of(OnlyWithSeveralDevices):
        failure = seen.failure
        yield Finding(
            "warning",
            f"where it sees several devices, the script fails with {failure.short_headline}",
            failure.place,
            Fix("On such a machine, show it one with CUDA_VISIBLE_DEVICES=0, or use a launcher."),
            [
                ("seen", f"with {seen.count} devices, and not with one"),
                *stack_details(failure.frames),
            ],
            failure_evidence(failure),
            simulated=True,
        )


def _thrown_in_native_code(output: str, crash: Crash) -> Failure | None:
    """After a device-side assert, a destructor often meets the error before Python does."""
    found = _UNCAUGHT.search(output) if crash.failure.type == "SIGABRT" else None
    return found and Failure(found[1], found[2].strip(), crash.failure.frames)


def _tail(output: str, crash: Crash) -> str:
    """What the script printed last, less the traceback that the finding already shows."""
    tracebacks = list(_TRACEBACK.finditer(output)) if crash.failure.frames else []
    before = output[: tracebacks[0].start()] if tracebacks else output
    lines = [line.rpartition("\r")[2] for line in before.replace("\r\n", "\n").split("\n")]
    lines = [line[:200] for line in lines if line.strip() and not NATIVE_FRAME.match(line)]
    return "\n".join(lines[-_TAIL_LINES:])


def _fix(crash: Crash) -> Fix:
    failure = crash.failure
    if failure.type == "SIGKILL":
        return Fix(
            "One of the job's processes sent it, or else the kernel did, for lack of memory."
        )
    if crash.kind == "signal":
        return Fix("Native code crashed at this line. Check its arguments and the library's build.")
    return Fix("Correct this error first: the job would stop here too. -v shows all its output.")
