"""Notice that the ranks of a rehearsal have stopped agreeing."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from ..evidence.base import Frame, Record
from ..evidence.collective_matcher import CollectiveMatcher
from ..evidence.devices import Accelerator
from ..evidence.job import Finished, NotExamined, Rendezvous
from ..evidence.rehearsal import Deadlock
from ..protocol.plan import Plan, RunFolder
from ..protocol.stacks import ask_for_stack
from .activity import traces_of_work

_IDLE_SECONDS = 4.0
_STILL_SECONDS = 10.0
# Where a rank blocks on its peers: a collective, DDP, or the end of a backward pass.
_WAITING_FILES = ("/torch/distributed/", "/torch/nn/parallel/distributed.py", "/torch/autograd/")


class _Look(NamedTuple):
    stack: list[Frame]
    traces: tuple[str, ...]
    since: float


class RankWatch:
    def __init__(self, plan: Plan, folder: RunFolder, now: Callable[[], float]) -> None:
        self._plan, self._folder, self._now = plan, folder, now
        self._matcher = CollectiveMatcher()
        self._running: dict[int, int] = {}
        self._looks: dict[int, _Look] = {}
        self._has_real_device = False
        self._looked_at = self._stirred_at = 0.0
        # A rank that waits for CUDA uses a whole CPU, so that says nothing about these.
        self.spinning: set[int] = set()

    def note(self, record: Record) -> None:
        self._matcher.add(record)
        self._looks.pop(record.pid, None)
        self.spinning.discard(record.pid)
        if isinstance(record, Rendezvous) and record.joined and self._plan.command == "rehearse":
            if not self._plan.makes_up_peers:
                self._running[record.pid] = record.rank
        elif isinstance(record, Finished):
            self._running.pop(record.pid, None)
        elif isinstance(record, Accelerator):
            self._has_real_device = not record.simulated

    def look_for_spinning(self, quiet: float) -> None:
        """`quiet` is how long ago the job's last record came."""
        if quiet < _IDLE_SECONDS or self._now() < self._stirred_at + _IDLE_SECONDS / 2:
            return
        now = self._stirred_at = self._now()
        self.spinning = set()
        for pid in self._running if self._has_real_device else ():
            stack = self.stack_of(pid)
            traces, last = traces_of_work(pid), self._looks.get(pid)
            is_still = last is not None and stack and (last.stack, last.traces) == (stack, traces)
            since = last.since if last and is_still else now
            self._looks[pid] = _Look(stack, traces, since)
            self.spinning |= {pid} if now - since >= _STILL_SECONDS else set()

    def stack_of(self, pid: int) -> list[Frame]:
        """Writing it leaves traces too, which are no sign that the process works."""
        before, last = traces_of_work(pid), self._looks.get(pid)
        stack = ask_for_stack(pid, self._folder.stack(pid), self._plan.user_package)
        if last is not None and last.traces == before:
            self._looks[pid] = last._replace(traces=traces_of_work(pid))
        return stack

    def conclusion(self, idle: float) -> list[Record] | None:
        """What to record, if there is no point in going on."""
        divergence = self._matcher.divergence
        if divergence is not None:
            why = "ddpdoctor shortened a loop on some ranks only, and they fell out of step"
            return [
                NotExamined("the rest of the script", why, blocking=True)
            ] * divergence.comes_from_shortening
        if idle < _IDLE_SECONDS or self._now() < self._looked_at + _IDLE_SECONDS:
            return None
        self._looked_at = self._now()
        stacks = {
            rank: self._looks[pid].stack if pid in self._looks else self.stack_of(pid)
            for pid, rank in self._running.items()
        }
        # On a device a collective returns at once, and the rank waits at some later line.
        in_collective = {self._running[pid] for pid in self.spinning if pid in self._running}
        in_collective &= self._matcher.waiting().keys()
        # A rank that sleeps or reads is only slow.
        is_stuck = all(r in in_collective or _waits_for_peers(s) for r, s in stacks.items())
        if len(stacks) > 1 and is_stuck:
            return [Deadlock(list(stacks), list(stacks.values()))]
        return None


def _waits_for_peers(stack: list[Frame]) -> bool:
    return bool(stack) and any(part in stack[-1].file for part in _WAITING_FILES)
