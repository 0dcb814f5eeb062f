"""What a scan has found so far. It can be stored, and merged with another node's."""

from __future__ import annotations

from collections import Counter
from dataclasses import astuple, dataclass
from typing import Any

from ...evidence.base import Failure, Frame
from ...evidence.scan import topic_of
from .census import Census

# A sample of these kinds still loads.
REMARKS = ("warning", "swallowed", "label")
_MAX_LISTED, _LISTED_OF_MOST = 50_000, 2000
_WITH_WHOLE_STACK = 200


@dataclass
class Fault:
    position: int
    kind: str
    failure: Failure
    files: list[str]
    detail: str = ""

    @property
    def topic(self) -> str:
        return topic_of(self.kind, self.detail)


class Tally:
    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self.census = Census()
        self.faults: dict[tuple[int, str], Fault] = {}
        self.unlisted: Counter[str] = Counter()
        self.count = 0
        self._listed: Counter[str] = Counter()
        self._listed_of_kind: Counter[str] = Counter()
        self._done: list[tuple[int, int]] = []

    def mark_done(self, start: int, stop: int) -> None:
        merged: list[tuple[int, int]] = []
        for low, high in sorted([*self._done, (start, stop)]):
            if merged and low <= merged[-1][1]:
                merged[-1] = (merged[-1][0], max(high, merged[-1][1]))
            elif low < high:
                merged.append((low, high))
        self._done, self.count = merged, sum(high - low for low, high in merged)

    def done(self) -> list[tuple[int, int]]:
        return self._done

    def left(self, total: int) -> list[tuple[int, int]]:
        edges = [0, *(min(edge, total) for pair in self._done for edge in pair), total]
        return [(low, high) for low, high in zip(edges[::2], edges[1::2]) if low < high]

    def full_topics(self) -> list[str]:
        """Those that are only counted from here on. Where most samples fail, a list is no use."""
        return [kind for kind, listed in self._listed_of_kind.items() if listed >= _MAX_LISTED] + [
            topic
            for topic, listed in self._listed.items()
            if listed >= _LISTED_OF_MOST and listed + self.unlisted[topic] > self.count / 2
        ]

    def add(self, fault: Fault) -> bool:
        """Whether it is new."""
        if (fault.position, fault.topic) in self.faults:
            return False
        self._listed[fault.topic] += 1
        self._listed_of_kind[fault.kind] += 1
        failure = fault.failure
        if self._listed[fault.topic] > _WITH_WHOLE_STACK:
            failure.frames, failure.message = (
                list(filter(None, [failure.place])),
                failure.message[:300],
            )
        self.faults[fault.position, fault.topic] = fault
        return True

    def to_json(self) -> dict[str, Any]:
        """The format is that of docs/scanning.md; a change needs a new format number."""
        return {
            "done": self._done,
            "unlisted": self.unlisted,
            "forms": self.census.to_json(),
            "faults": [
                {
                    "position": fault.position,
                    "kind": fault.kind,
                    "detail": fault.detail,
                    "type": fault.failure.type,
                    "message": fault.failure.message,
                    "ours": fault.failure.ours,
                    "frames": [astuple(frame) for frame in fault.failure.frames],
                    "files": fault.files,
                }
                for fault in self.faults.values()
            ],
        }

    def absorb(self, stored: dict[str, Any]) -> list[Fault]:
        """Returns the faults that are new."""
        for start, stop in stored["done"]:
            self.mark_done(start, stop)
        self.unlisted.update(stored["unlisted"])
        self.census.absorb(stored["forms"])
        faults = [
            Fault(
                entry["position"],
                entry["kind"],
                Failure(
                    entry["type"],
                    entry["message"],
                    [Frame(*f) for f in entry["frames"]],
                    entry["ours"],
                ),
                entry["files"],
                entry["detail"],
            )
            for entry in stored["faults"]
        ]
        return [fault for fault in faults if self.add(fault)]
