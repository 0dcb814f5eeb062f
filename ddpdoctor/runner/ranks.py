"""Notice that the ranks of a rehearsal have stopped agreeing."""

from __future__ import annotations

import time

from ..evidence.base import Frame, Record
from ..evidence.collective_matcher import CollectiveMatcher
from ..evidence.job import Finished, NotExamined, Rendezvous
from ..evidence.rehearsal import Deadlock
from ..protocol.plan import Plan, RunFolder
from ..protocol.stacks import ask_for_stack

_IDLE_SECONDS = 4.0
# Where a rank blocks on its peers: a collective, DDP, or the end of a backward pass.
_WAITING_FILES = ("/torch/distributed/", "/torch/nn/parallel/distributed.py", "/torch/autograd/")


class RankWatch:
    def __init__(self, plan: Plan, folder: RunFolder) -> None:
        self._plan, self._folder = plan, folder
        self._matcher = CollectiveMatcher()
        self._running: dict[int, int] = {}
        self._looked_at = 0.0

    def note(self, record: Record) -> None:
        self._matcher.add(record)
        if isinstance(record, Rendezvous) and record.joined and self._plan.command == "rehearse":
            if not self._plan.makes_up_peers:
                self._running[record.pid] = record.rank
        elif isinstance(record, Finished):
            self._running.pop(record.pid, None)

    def conclusion(self, idle: float) -> list[Record] | None:
        """What to record, if there is no point in going on."""
        divergence = self._matcher.divergence
        if divergence is not None:
            why = "ddpdoctor shortened a loop on some ranks only, and they fell out of step"
            return [
                NotExamined("the rest of the script", why, blocking=True)
            ] * divergence.comes_from_shortening
        if idle < _IDLE_SECONDS or time.monotonic() < self._looked_at + _IDLE_SECONDS:
            return None
        self._looked_at = time.monotonic()
        package = self._plan.user_package
        stacks = {
            rank: ask_for_stack(pid, self._folder.stack(pid), package)
            for pid, rank in self._running.items()
        }
        # A rank that sleeps or reads is only slow.
        if len(stacks) > 1 and all(map(_waits_for_peers, stacks.values())):
            return [Deadlock(list(stacks), list(stacks.values()))]
        return None


def _waits_for_peers(stack: list[Frame]) -> bool:
    return bool(stack) and any(part in stack[-1].file for part in _WAITING_FILES)
