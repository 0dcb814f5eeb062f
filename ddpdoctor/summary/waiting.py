"""Read the sampled processes of a live job: what each does, and who waits for whom."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from ..evidence.attached import Sampled
from ..evidence.base import innermost_user_frame
from ..evidence.job import NotExamined
from ..evidence.units import numbered
from ..evidence.view import Evidence
from ..paths import at

_BUSY_SHARE = 0.25
_COLLECTIVE_FILES = ("/distributed/distributed_c10d.py", "/distributed/utils.py", "/rendezvous.py")


def ranks(evidence: Evidence) -> list[Sampled]:
    found = [process for process in evidence.of(Sampled) if process.role == "rank"]
    return sorted(found, key=lambda process: process.number or 0)


def collective_of(process: Sampled) -> str:
    """What a rank that blocks on its peers has called, if it does."""
    stack = process.stack
    inside = stack[max((n for n, f in enumerate(stack) if f.user), default=-1) + 1 :]
    if not inside:
        return ""
    if inside[-1].file.endswith(_COLLECTIVE_FILES):
        calls = [f.function for f in inside if f.file.endswith(_COLLECTIVE_FILES)]
        return next((name for name in calls if not name.startswith("_")), calls[-1])
    if inside[-1].file.endswith("/nn/parallel/distributed.py"):
        return "DDP's forward pass"
    is_backward = inside[-1].function in ("_engine_run_backward", "backward")
    return "backward" if is_backward and process.cpu_share < _BUSY_SHARE else ""


def awaited_workers(evidence: Evidence, rank: Sampled) -> list[Sampled] | None:
    """Its workers that are in the middle of something; None if it is not waiting for a batch."""
    if not any(frame.function in ("_get_data", "_try_get_data") for frame in rank.stack):
        return None
    helpers = {p.process for p in evidence.of(Sampled) if p.parent == rank.process}
    mine = [
        p
        for p in evidence.of(Sampled)
        if p.role == "worker" and p.parent in (rank.process, *helpers)
    ]
    return [worker for worker in mine if worker.status == "stopped" or not _is_idle(worker)]


def _is_idle(worker: Sampled) -> bool:
    functions = [frame.function for frame in worker.stack]
    return functions[functions.index("_worker_loop") + 1 :][:1] == ["get"]


def is_busy(evidence: Evidence, process: Sampled) -> bool:
    if process.has_moved:
        return True
    workers = awaited_workers(evidence, process) if process.role == "rank" else None
    if workers is not None:
        return any(is_busy(evidence, worker) for worker in workers)
    return process.cpu_share >= _BUSY_SHARE and not _may_spin(evidence, process)


def spins(process: Sampled) -> bool:
    return process.is_still and process.cpu_share >= _BUSY_SHARE


def _may_spin(evidence: Evidence, process: Sampled) -> bool:
    """On a GPU collectives return at once, and the rank then spins in any call for a result."""
    if collective_of(process):
        return True
    # Without a device, one rank may compute in native code while the others wait for it.
    others = [rank for rank in ranks(evidence) if rank is not process]
    all_spin = bool(others) and all(map(spins, others))
    return process.role == "rank" and process.is_still and (process.has_device or all_spin)


def _at(process: Sampled) -> str:
    return at(innermost_user_frame(process.stack))


def _in(process: Sampled) -> str:
    if process.status == "stopped":
        return f"stopped by a signal{_at(process)}"
    call = process.system_call or (f"{process.stack[-1].function}()" if process.stack else "")
    return f"in {call.replace('<module>()', 'its top level')}{_at(process)}"


def _doing(evidence: Evidence, rank: Sampled) -> tuple[str, str]:
    """A verb in the plural, and the rest."""
    workers = awaited_workers(evidence, rank)
    if not rank.stack:
        return "are", f"{rank.status}, at {rank.cpu_share:.0%} CPU"
    if collective_of(rank) and rank.status != "stopped":
        return "wait", f"in {collective_of(rank)}{_at(rank)}"
    if workers:
        return "wait", f"for worker {workers[0].number}, which is {_in(workers[0])}"
    if workers is not None:
        return "wait", f"for a batch{_at(rank)}, with no worker loading one"
    if is_busy(evidence, rank):
        return "work", _at(rank).lstrip()
    if spins(rank):
        return "spin", f"without moving{_at(rank)}"
    return "are", _in(rank)


def sentences(evidence: Evidence) -> list[str]:
    """Equal ranks are grouped."""
    groups: dict[tuple[str, str], list[int]] = defaultdict(list)
    for rank in ranks(evidence):
        groups[_doing(evidence, rank)].append(rank.number or 0)
    told = []
    for (verb, rest), numbers in groups.items():
        singular = "is" if verb == "are" else f"{verb}s"
        told.append(
            f"{numbered('rank', numbers)} {verb if len(set(numbers)) > 1 else singular} {rest}"
        )
    return told


def hangs(evidence: Evidence) -> bool:
    found = ranks(evidence)
    return bool(found) and all(rank.stack and not is_busy(evidence, rank) for rank in found)


def lines(evidence: Evidence) -> Iterator[tuple[str, str]]:
    processes = evidence.of(Sampled)
    seconds = max((process.seconds for process in processes), default=0)
    yield "sampled", f"{len(processes)} Python processes for {seconds:.0f} s, without pausing them"
    if any(process.no_stack for process in processes):
        for process in processes:
            state = f"{process.status}, at {process.cpu_share:.0%} CPU"
            yield f"pid {process.process}", f"{state} {process.system_call}".strip()
    elif not hangs(evidence) and ranks(evidence):
        yield "job", "is busy, not hanging: " + "; ".join(sentences(evidence))


def omissions(evidence: Evidence) -> Iterator[NotExamined]:
    for why in dict.fromkeys(p.no_stack for p in evidence.of(Sampled) if p.no_stack):
        blind = [p for p in evidence.of(Sampled) if p.no_stack == why]
        what = f"the stacks of {numbered('process', (p.process for p in blind))}"
        yield NotExamined(what, why, blocking=any(p.role == "rank" for p in blind))
    if not ranks(evidence):
        yield NotExamined("the job", "it has no running rank on this node", blocking=True)
