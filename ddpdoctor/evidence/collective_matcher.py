"""Match the ranks' collectives against each other, as they come."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from .base import Record
from .job import Finished
from .rehearsal import Collective, ReceivesFromAnyone


@dataclass
class Divergence:
    # What each member did at this point; None for a rank that had ended.
    calls: dict[int, Collective | None]
    agreed: int
    before: Collective | None
    time: float

    @property
    def comes_from_shortening(self) -> bool:
        """Whether we cut a loop short on one rank while another is still in it."""
        calls = [call for call in self.calls.values() if call is not None]
        cut = {site for call in calls for site in call.cut_loops}
        return any(
            site in cut and site not in call.cut_loops for call in calls for site in call.loops
        )


class CollectiveMatcher:
    def __init__(self, records: Iterable[Record] = ()) -> None:
        self._calls: dict[str, dict[int, list[Collective]]] = defaultdict(lambda: defaultdict(list))
        self._ended: set[int] = set()
        self._open_receivers: set[int] = set()
        self._stage = 0
        self.divergence: Divergence | None = None
        for record in records:
            self.add(record)

    def add(self, record: Record) -> None:
        if self.divergence is not None:
            return
        if isinstance(record, (Collective, Finished)) and record.script_stage > self._stage:
            # The next program of a shell script has new ranks under the same numbers.
            self._stage, self._ended, self._open_receivers = record.script_stage, set(), set()
            self._calls.clear()
        if isinstance(record, ReceivesFromAnyone):
            self._open_receivers.add(record.rank)
            for name, group in list(self._calls.items()):
                if self._is_unmatchable(max(group.values(), key=len)[0]):
                    del self._calls[name]
        elif isinstance(record, Collective) and not self._is_unmatchable(record):
            mine = self._calls[record.group][record.rank]
            mine.append(record)
            self._compare(record, len(mine) - 1, record.time)
        elif isinstance(record, Finished) and record.reason == "end" and record.is_rank:
            self._ended.add(record.rank)
            for call, position in self._unanswered():
                self._compare(call, position, record.time)

    def _is_unmatchable(self, call: Collective) -> bool:
        return call.is_transfer and call.members[1] in self._open_receivers

    def _compare(self, call: Collective, position: int, now: float) -> None:
        group = self._calls[call.group]
        calls = {
            rank: group[rank][position] if position < len(group[rank]) else None
            for rank in call.members
            if position < len(group[rank]) or (rank in self._ended and not call.may_follow_the_end)
        }
        if self.divergence is None and len({c and c.signature for c in calls.values()}) > 1:
            before = group[call.rank][position - 1] if position else None
            self.divergence = Divergence(calls, position, before, now)

    def _unanswered(self) -> list[tuple[Collective, int]]:
        """For each group, the first call that some member has not made."""
        found = []
        for group in self._calls.values():
            longest = max(group.values(), key=len)
            position = min(len(group[rank]) for rank in longest[0].members)
            found += [(calls[position], position) for calls in group.values() if calls[position:]]
        return found

    def waiting(self) -> dict[int, Collective]:
        return {call.rank: call for call, _ in self._unanswered()}

    def last_calls(self, count: int) -> list[tuple[int, dict[int, Collective]]]:
        """Numbered, of the group that diverged or else the busiest, up to the divergence."""
        if not self._calls:
            return []
        group = max(self._calls.values(), key=lambda ranks: max(map(len, ranks.values())))
        end = max(map(len, group.values()))
        if self.divergence is not None:
            call = next(filter(None, self.divergence.calls.values()))
            group, end = self._calls[call.group], self.divergence.agreed + 1
        return [
            (n + 1, {rank: calls[n] for rank, calls in group.items() if n < len(calls)})
            for n in range(max(0, end - count), end)
        ]
