"""What goes wrong only with as many ranks as the real job has."""

from __future__ import annotations

from collections.abc import Iterator

from ddpdoctor.evidence.job import AnswerMadeUp, Crash, Finished
from ddpdoctor.evidence.messages import abridged
from ddpdoctor.evidence.rehearsal import Stepped
from ddpdoctor.evidence.view import Evidence
from ddpdoctor.finding import Finding, Fix
from ddpdoctor.paths import at

from .common import cause_of, failure_evidence, message_text, stack_details
from .known_errors import with_cause


def _of_crash(evidence: Evidence, crash: Crash) -> Finding:
    failure, size = crash.failure, evidence.world_size
    records = evidence.side_run("real-size")
    answer = next((r for r in records if isinstance(r, AnswerMadeUp) and r.pid == crash.pid), None)
    details = [("error", crash.complaint or message_text(failure))]
    details.append(("seen", f"as rank {crash.rank} of {size}, with made-up peers"))
    if answer is not None:
        where = at(answer.place)
        details.append(("but", f"the other ranks' part in {answer.kind}{where} was made up"))
    headline = abridged(crash.complaint or failure.headline, 100)
    finding = Finding(
        "error" if answer is None or failure.simulated else "warning",
        f"on the real job's {size} ranks, rank {crash.rank} fails with {headline}",
        failure.place,
        Fix(f"Choose batch sizes, accumulation and splits that suit {size} ranks, or fewer ranks."),
        details + stack_details(failure.frames),
        {**failure_evidence(failure), "world_size": size, "rank": crash.rank},
        simulated=failure.simulated,
        cause=cause_of(failure),
    )
    return with_cause(finding, failure)


def findings(evidence: Evidence) -> Iterator[Finding]:
    records, size = evidence.side_run("real-size"), evidence.world_size
    crash = evidence.side_run_crash("real-size")
    if crash is not None:
        if not crash.failure.attribution:
            yield _of_crash(evidence, crash)
        return
    trained = {r.rank for r in records if isinstance(r, Stepped)}
    ended = [r for r in records if isinstance(r, Finished) and r.is_rank and r.reason == "end"]
    idle = next((finish for finish in ended if finish.rank not in trained), None)
    all_train = len({step.rank for step in evidence.of(Stepped)}) == evidence.ranks_run
    is_guess = any(isinstance(r, AnswerMadeUp) for r in records)
    if idle is not None and all_train and not evidence.why_side_run_stopped("real-size"):
        loader = next((view for view in evidence.loaders if evidence.trains_on(view)), None)
        yield Finding(
            "warning" if is_guess else "error",
            f"on the real job's {size} ranks, rank {idle.rank} ends without a training step",
            loader.facts.place if loader else None,
            Fix("Its share of the data is less than one step needs. Use a smaller batch."),
            [("seen", f"each of {evidence.ranks_run} ranks trains")],
            {"world_size": size, "rank": idle.rank},
        )
