"""What follows from the batches that ddpdoctor deals to a job, and is no fault of the job's."""

from __future__ import annotations

from ..evidence.base import Record
from ..evidence.extremes import DealingBegan, DealingEnded, Dealt, DealtEnded
from ..evidence.job import Crash, Finished, JobEnded, NotExamined, Participant, Refusal, Usage
from ..evidence.training import Backward
from .attempt import Attempt

_ALWAYS_KEPT = (Dealt, DealtEnded, DealingEnded, Refusal, Usage, JobEnded)


def drop_aftermath(scan: Attempt) -> None:
    """Past its first step, a scanned script counts only for what becomes of the dealt batches."""
    if not scan.of(DealingBegan):
        return
    first = scan.of(DealingBegan)[0]
    finishes = {r.pid: r.time for r in scan.of(Finished) if r.reason == "step"}
    ranks = {r.pid for r in scan.of(Participant) if r.script_stage == first.script_stage}
    have_all_finished = len(finishes) >= max(r.world_size for r in scan.of(Participant))
    since = max(finishes.values(), default=first.time)

    def is_aftermath(record: Record) -> bool:
        if isinstance(record, _ALWAYS_KEPT) or record.time < first.time:
            return False
        if record.pid in finishes:
            return record.time > finishes[record.pid]
        is_of_the_end = isinstance(record, (Crash, NotExamined)) and have_all_finished
        return is_of_the_end and record.script_stage == first.script_stage and record.time > since

    dropped = list(filter(is_aftermath, scan.records))
    scan.records[:] = [record for record in scan.records if not is_aftermath(record)]
    if have_all_finished and scan.end.how != "interrupted" and not scan.of(NotExamined):
        scan.end.how = "done"
    # With several ranks, it may be their collectives that abort over batches of unlike shapes.
    if len(ranks) == 1:
        _blame_open_batch(scan, [r for r in dropped if isinstance(r, Crash) and r.kind == "signal"])


def _blame_open_batch(scan: Attempt, deaths: list[Crash]) -> None:
    ended = {record.number for record in scan.of(DealtEnded)}
    for dealt in scan.of(Dealt)[-1:]:
        for death in deaths[:1] if dealt.number not in ended else ():
            if death.failure.attribution is None and death.failure.type != "SIGKILL":
                ending = DealtEnded(dealt.number, "failed", death.failure)
                ending.pid, ending.attempt = dealt.pid, dealt.attempt
                scan.records.insert(-1, ending)


def may_have_upset(rehearsal: Attempt) -> bool:
    """Whether it failed after it had trained on a last batch, which no step follows in the job."""
    if rehearsal.crash is None and rehearsal.end.how != "diverged":
        return False
    return any(
        each.pid == dealt.pid and each.time > dealt.time and each.samples <= 1
        for dealt in rehearsal.of(Dealt)
        if dealt.extreme == "last"
        for each in rehearsal.of(Backward)
    )
