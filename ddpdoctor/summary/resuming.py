"""Say how the job fared when it was run again on the checkpoint that it had written."""

from __future__ import annotations

from collections.abc import Iterator

from ..evidence.job import Crash, NotExamined, PeersMadeUp
from ..evidence.rehearsal import FileUse, LoopEnded
from ..evidence.view import Evidence

# What a script that resumes with nothing left to do raises, when it prints its last loss.
_NOTHING_RAN = ("NameError", "UnboundLocalError", "ZeroDivisionError")


def resumed_from(evidence: Evidence) -> FileUse | None:
    """The first read of a checkpoint that the rehearsal wrote."""
    uses = [record for record in evidence.side_run("resume") if isinstance(record, FileUse)]
    for position, use in enumerate(uses):
        is_new = any(earlier.is_write and earlier.path == use.path for earlier in uses[:position])
        if not use.is_write and not is_new and use.path in evidence.end.diverted:
            return use
    return None


def _had_nothing_to_do(evidence: Evidence, crash: Crash) -> bool:
    had_finished = not any(loop.was_cut for loop in evidence.of(LoopEnded) if loop.over_epochs)
    return had_finished and crash.failure.type in _NOTHING_RAN


def resuming_crash(evidence: Evidence) -> Crash | None:
    """One that is the user's."""
    crash = evidence.side_run_crash("resume")
    if crash is None or crash.failure.attribution or "shortening" in crash.suspects:
        return None
    return None if _had_nothing_to_do(evidence, crash) else crash


def has_resumed(evidence: Evidence) -> bool:
    is_whole = not evidence.side_run_crash("resume") and not evidence.why_side_run_stopped("resume")
    return is_whole and resumed_from(evidence) is not None


def gaps(evidence: Evidence) -> Iterator[NotExamined]:
    crash = evidence.side_run_crash("resume")
    if not evidence.reached_training:
        return
    if evidence.of(PeersMadeUp):
        yield NotExamined(
            "resuming", "most ranks did not run, so a checkpoint may lack their parts"
        )
    elif not evidence.side_run("resume"):
        saved = any(use.is_write and use.is_checkpoint for use in evidence.of(FileUse))
        has_failed = saved or evidence.crashes or evidence.end.how not in ("exited", "done")
        why = "the run ended first" if has_failed else "it wrote no checkpoint"
        yield NotExamined("resuming", why, blocking=saved)
    elif why := evidence.why_side_run_stopped("resume"):
        yield NotExamined("resuming", why, blocking=True)
    elif resumed_from(evidence) is None:
        why = "run again, it read no checkpoint; if that needs a flag, give it with --resume-args"
        yield NotExamined("resuming", why + (f" ({crash.failure.short_headline})" if crash else ""))
    elif crash is not None and resuming_crash(evidence) is None:
        raised = crash.failure.short_headline
        why = f"it raised {raised}, which may come from the shortened first run"
        yield NotExamined("resuming", why, blocking=not _had_nothing_to_do(evidence, crash))
