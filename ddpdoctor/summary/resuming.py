"""Say how the job fared when it was run again on the checkpoint that it had written."""

from __future__ import annotations

from collections.abc import Iterator

from ..evidence.job import Crash, NotExamined, PeersMadeUp
from ..evidence.rehearsal import FileUse, LoopEnded
from ..evidence.resuming import Contents, ResumedWith, first_read
from ..evidence.view import Evidence
from ..paths import shown
from .branches import late_branches
from .resume_comparison import Compared, compare

# What a script that resumes with nothing left to do raises, when it prints its last loss.
_NOTHING_RAN = ("NameError", "UnboundLocalError", "ZeroDivisionError")
_SLIPS = ("AttributeError", "NameError", "UnboundLocalError", "TypeError")
_RANKS = {"same": 0, "unknown": 1, "other": 2, "lost": 3}


def resumed_from(evidence: Evidence) -> FileUse | None:
    """The first read of a checkpoint that the rehearsal wrote."""
    saved = (use.path for use in evidence.of(FileUse) if use.is_save)
    return first_read(evidence.side_run("resume"), {*evidence.end.diverted, *saved})


def resumed_with(evidence: Evidence) -> ResumedWith:
    said = (record for record in evidence.side_run("resume") if isinstance(record, ResumedWith))
    return next(said, ResumedWith("", "plain", None))


def doubt(evidence: Evidence) -> str:
    """Why ddpdoctor's way to resume the job may not be the user's; empty if there is no reason."""
    used = resumed_with(evidence)
    if used.how == "guess":
        return "that option may not be meant for resuming"
    is_chosen = used.names_file and used.how in ("option", "call")
    is_slim = not any(each.has_optimizer for each in evidence.of(Contents))
    if is_chosen and is_slim and any(late_branches(evidence)):
        return "a branch that did not run may save a fuller checkpoint"
    return ""


def compared(evidence: Evidence) -> list[Compared]:
    """For each topic: what differs; or else one entry that says whether it is the same."""
    read = resumed_from(evidence)
    found = (
        compare(evidence, read, resumed_with(evidence)) if read and has_resumed(evidence) else []
    )
    worst = {one.topic: one.outcome for one in sorted(found, key=lambda one: _RANKS[one.outcome])}
    return [one for one in dict.fromkeys(found) if one.outcome == worst[one.topic]]


def lines(evidence: Evidence) -> Iterator[tuple[str, str]]:
    read, used = resumed_from(evidence), resumed_with(evidence)
    if read is None or not has_resumed(evidence):
        return
    text = f"from {shown(read.path)}" + (used.text and f", with {used.text}")
    text += ", which the script does not pass itself" * (used.how == "call")
    if same := [one.topic for one in compared(evidence) if one.outcome == "same"]:
        text += f"\nas in the unbroken run: {', '.join(same)}"
    yield "resumed", text


def _had_nothing_to_do(evidence: Evidence, crash: Crash) -> bool:
    had_finished = not any(loop.was_cut for loop in evidence.of(LoopEnded) if loop.over_epochs)
    return had_finished and crash.failure.type in _NOTHING_RAN


def resuming_crash(evidence: Evidence) -> Crash | None:
    """One that is the user's."""
    crash = evidence.side_run_crash("resume")
    if crash is None or crash.failure.attribution or "shortening" in crash.suspects:
        return None
    return None if _had_nothing_to_do(evidence, crash) or doubt(evidence) else crash


def crash_on_the_way(evidence: Evidence) -> Crash | None:
    """A slip in the job's code that only a second run comes to, before it has read anything.

    A job may well refuse to start on its old files. It does so on purpose, or by an OSError.
    """
    crash = resuming_crash(evidence)
    if crash is None or resumed_from(evidence) or crash.source.startswith(("raise ", "assert ")):
        return None
    is_own_line = any(frame.user for frame in crash.failure.frames[-1:])
    return crash if is_own_line and crash.failure.type in _SLIPS else None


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
        saved = any(use.is_save for use in evidence.of(FileUse))
        has_failed = saved or evidence.crashes or not evidence.end.is_orderly
        where = " outside the folders of --allow-write" * bool(evidence.end.written)
        why = "the run ended first" if has_failed else f"it wrote no checkpoint{where}"
        yield NotExamined("resuming", why, blocking=saved)
    elif why := evidence.why_side_run_stopped("resume"):
        yield NotExamined("resuming", why, blocking=True)
    elif crash_on_the_way(evidence):
        yield NotExamined("resuming", "it crashed before it had read a checkpoint")
    elif resumed_from(evidence) is None:
        why = "run again, it read no checkpoint; if that needs a flag, give it with --resume-args"
        yield NotExamined("resuming", why + (f" ({crash.failure.short_headline})" if crash else ""))
    elif crash is not None and resuming_crash(evidence) is None:
        raised = crash.failure.short_headline
        why = f"it raised {raised}, which may come from the shortened first run"
        if reason := doubt(evidence):
            why = f"with {resumed_with(evidence).text} it raised {raised}, but {reason}; "
            why += "see --resume-args"
        is_harmless = bool(reason) or _had_nothing_to_do(evidence, crash)
        yield NotExamined("resuming", why, blocking=not is_harmless)
    elif crash is None:
        yield from _uncompared(evidence)


def _uncompared(evidence: Evidence) -> Iterator[NotExamined]:
    found = compared(evidence)
    if not found:
        why = "the two runs have no step after that checkpoint in common"
        yield NotExamined("whether the resumed job is the same job", why)
    elif topics := [one.topic for one in found if one.outcome == "unknown"]:
        why = "it is not as in the unbroken run, which may come from that run's shortened loops"
        yield NotExamined(f"the resumed job's {', '.join(topics)}", why)
