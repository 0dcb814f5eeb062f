"""Tell what the number of ranks causes from what the job does at any size.

There are three runs to compare: two real ranks, two with made-up peers, and two of the real number
with made-up peers. Each differs from the next in one thing.
"""

from __future__ import annotations

from ..evidence.base import Attribution, Basis
from ..evidence.devices import Accelerator
from ..evidence.job import AnswerMadeUp, Crash, Finished, Launched, Rendezvous
from ..evidence.loaders import Loader, LoaderBuilt, LoaderTaken
from ..evidence.rehearsal import Collective, FileUse, LoopEnded, Reached, RealShares, Stepped
from ..protocol.seat import USUAL_NODE
from .attempt import Attempt
from .attribution import lacks_what_the_job_writes


def is_shrunk(attempt: Attempt) -> bool:
    return any(launch.is_shrunk for launch in attempt.of(Launched))


def awaits_other_nodes(attempt: Attempt) -> bool:
    """It waits for ranks that it does not start, as one node of several does."""
    latest = {record.pid: record for record in attempt.of(Rendezvous)}
    return attempt.end.how == "idle" and any(not record.joined for record in latest.values())


def has_begun(attempt: Attempt) -> bool:
    is_at_step = any(finish.reason == "step" for finish in attempt.of(Finished))
    return is_at_step or bool(attempt.of(Stepped) or attempt.of(LoaderBuilt))


def _has_counted(attempt: Attempt) -> bool:
    return any(seen.was_counted for seen in attempt.of(Accelerator))


def has_left_at_once(attempt: Attempt) -> bool:
    """Some scripts count their devices, and leave without an error if there are too few."""
    return _has_counted(attempt) and attempt.is_whole and not has_begun(attempt)


def has_taken_devices(attempt: Attempt) -> bool:
    return bool(attempt.of(Launched)) or any(seen.initialised for seen in attempt.of(Accelerator))


def devices_turned_down(attempt: Attempt) -> Accelerator | None:
    """Those that a script without a launcher may have found too few, as it gave up unstarted."""
    seen, crash = attempt.of(Accelerator), attempt.crash
    if not seen or seen[-1].count >= USUAL_NODE or has_taken_devices(attempt):
        return None
    if crash is None:
        return seen[-1] if has_left_at_once(attempt) else None
    is_own = crash.main and crash.kind not in ("target", "arguments", "stdin")
    has_started = bool(attempt.of(Stepped) or attempt.of(LoaderTaken))
    # Only the stand-in notices being counted.
    is_suspect = is_own and not has_started and (_has_counted(attempt) or not seen[-1].simulated)
    return seen[-1] if is_suspect else None


def may_come_from_shrinking(attempt: Attempt) -> bool:
    crash = attempt.crash
    if crash is None or not is_shrunk(attempt) or crash.kind in ("target", "stdin"):
        return False
    cause = crash.failure.attribution and crash.failure.attribution.cause
    if cause not in (None, "stand-in", "world-size") or "shortening" in crash.suspects:
        return False
    # Other ranks draw other samples, so a run without such a crash would prove nothing.
    is_in_loader = any("/utils/data/_utils/" in frame.file for frame in crash.failure.frames)
    moments = [
        record
        for record in attempt.records
        if isinstance(record, (Stepped, LoopEnded, Reached)) and record.pid == crash.pid
    ]
    has_worked_before = bool(moments) and isinstance(moments[-1], Stepped) and moments[-1].count > 1
    return not (is_in_loader or has_worked_before)


def is_same(crash: Crash | None, other: Crash | None) -> bool:
    if crash is None or other is None:
        return False
    return (crash.failure.type, crash.failure.place) == (other.failure.type, other.failure.place)


def may_need_real_peers(attempt: Attempt, records_collectives: bool) -> bool:
    """Whether its ranks had heard from each other by the time that it crashed."""
    if records_collectives:
        return bool(attempt.of(Collective))
    return any(record.joined for record in attempt.of(Rendezvous))


def made_up_answer(attempt: Attempt) -> AnswerMadeUp | None:
    """One that the rank that crashed had been given."""
    crash = attempt.crash
    return next((r for r in attempt.of(AnswerMadeUp) if crash and r.pid == crash.pid), None)


def blame_made_up_peers(crash: Crash, basis: Basis) -> None:
    crash.failure.attribution = Attribution(
        "world-size",
        basis,
        f"it raised {crash.failure.short_headline} with only two of its ranks running, and may "
        "need what the others send or write",
    )


def may_lack_files_of_peers(attempt: Attempt, crash: Crash) -> bool:
    """The ranks that do not run have written nothing."""
    are_writers = any(use.is_write and use.rank for use in attempt.of(FileUse))
    return are_writers or lacks_what_the_job_writes(crash, attempt)


def attribute_without_control(attempt: Attempt) -> None:
    """For a job that cannot run at another size, so that no rerun can tell."""
    crash = attempt.crash
    if crash is None or crash.failure.attribution or crash.failure.simulated:
        return
    if made_up_answer(attempt) or may_lack_files_of_peers(attempt, crash):
        blame_made_up_peers(crash, "guessed")


def correct_shares(loaders: list[Loader], at_real_size: Attempt) -> None:
    """Two ranks work the real ranks' batches out from their own batch size.

    Many scripts divide a global one by the number of ranks.
    """
    seen = {shares.key: shares for shares in at_real_size.of(RealShares)}
    is_scaled = any(f.key in seen and seen[f.key].batch_size != f.batch_size for f in loaders)
    for facts in loaders:
        if facts.key in seen:
            facts.real_batches = seen[facts.key].batches
            facts.batches_seen = _batches_seen(facts.key, at_real_size)
        elif is_scaled:
            facts.real_batches = None


def _batches_seen(key: str, at_real_size: Attempt) -> list[tuple[int, int]]:
    """A rank that has asked its made-up peers something may have evened its share out with them."""
    answers = at_real_size.of(AnswerMadeUp)
    return [
        (shares.rank, shares.own_batches)
        for shares in at_real_size.of(RealShares)
        if shares.key == key
        and shares.own_batches is not None
        and not any(answer.pid == shares.pid and answer.time <= shares.time for answer in answers)
    ]
