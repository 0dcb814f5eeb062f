"""Say what was learnt about the job at the size that it really has."""

from __future__ import annotations

from collections.abc import Iterator

from ..evidence.job import Finished, JobEnded, Launched, NotExamined, PeersMadeUp
from ..evidence.units import numbered
from ..evidence.view import Evidence


def lines(evidence: Evidence) -> Iterator[tuple[str, str]]:
    size, records = evidence.world_size, evidence.side_run("real-size")
    finished = {r.rank for r in records if isinstance(r, Finished) and r.reason != "crash"}
    is_unknown = any(not launch.is_size_known for launch in evidence.of(Launched))
    finished = set() if evidence.side_run_crash("real-size") else finished
    if carried := {record.rank for record in evidence.of(PeersMadeUp)}:
        ranks = numbered("rank", carried)
        doubt = "; the real number is unknown, as it depends on the devices" * is_unknown
        text = f"{ranks} of {size} ran with made-up peers, as it needs them all{doubt}"
        if others := finished - carried:
            text += f"; {numbered('rank', others)} ran up to two steps"
        yield "real size", text
    elif finished:
        ranks = numbered("rank", finished)
        yield "real size", f"{ranks} of {size} ran up to two steps, with made-up peers"
    elif is_unknown and not any(launch.can_take_real_size for launch in evidence.of(Launched)):
        yield "real size", "unknown, as the script starts a rank for each device; give --world-size"
    elif is_unknown:
        yield "real size", "unknown; give the launch line, or --world-size"


def uncompared(evidence: Evidence) -> Iterator[NotExamined]:
    if evidence.of(PeersMadeUp):
        what = "whether the ranks agree on their collectives, gradients and weights"
        why = f"the job needs all its {evidence.world_size} ranks; --nproc runs as many"
        yield NotExamined(what, why)


def gaps(evidence: Evidence) -> Iterator[NotExamined]:
    if why := evidence.why_side_run_stopped("nodes"):
        yield NotExamined("the job on several nodes", why, blocking=True)
    if why := evidence.why_side_run_stopped("real-size"):
        # The limits of made-up peers are no reason to hold back a job that passed on real ones.
        ends = [r.how for r in evidence.side_run("real-size") if isinstance(r, JobEnded)]
        is_cut_off = any(how in ("timeout", "memory", "interrupted") for how in ends)
        yield NotExamined(f"the job on {evidence.world_size} ranks", why, blocking=is_cut_off)
