"""What a scan has found so far. It can be stored, and merged with another node's."""

from __future__ import annotations

from collections import Counter
from dataclasses import astuple, dataclass
from typing import Any

from ...evidence.base import Attribution, Failure, Frame, clipped
from ...evidence.scan import FaultKind, topic_of
from .classes import FolderNumbers
from .shape_counts import ShapeCounts

# A sample of these kinds still loads.
STILL_LOADS = ("warning", "swallowed", "label")
_MAX_LISTED, _LISTED_OF_MOST = 50_000, 2000
_WITH_WHOLE_STACK = 200


@dataclass
class Fault:
    position: int
    kind: FaultKind
    failure: Failure
    files: list[str]
    detail: str = ""

    @property
    def topic(self) -> str:
        return topic_of(self.kind, self.detail)


class ScanResults:
    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self.shapes = ShapeCounts()
        self.faults: dict[tuple[int, str], Fault] = {}
        self.unlisted: Counter[str] = Counter()
        self.count = 0
        self.classes = FolderNumbers()
        # Of the batches that a function of the job's has collated, in bytes.
        self.largest: tuple[int, list[int]] = (0, [])
        self.smallest_batch = 0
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

    def note_batches(self, smallest: int, largest: tuple[int, list[int]]) -> None:
        self.smallest_batch = min(filter(None, (self.smallest_batch, smallest)), default=0)
        self.largest = max(self.largest, largest)

    def done(self) -> list[tuple[int, int]]:
        return self._done

    def left(self, total: int) -> list[tuple[int, int]]:
        edges = [0, *(min(edge, total) for pair in self._done for edge in pair), total]
        return [(low, high) for low, high in zip(edges[::2], edges[1::2]) if low < high]

    def full_topics(self) -> list[str]:
        """The topics whose faults are only counted from now on, as there are too many to list."""
        return [kind for kind, listed in self._listed_of_kind.items() if listed >= _MAX_LISTED] + [
            topic
            for topic, listed in self._listed.items()
            if listed >= _LISTED_OF_MOST and listed + self.unlisted[topic] > self.count / 2
        ]

    def add(self, fault: Fault) -> bool:
        """Returns whether the fault is new."""
        if (fault.position, fault.topic) in self.faults:
            return False
        self._listed[fault.topic] += 1
        self._listed_of_kind[fault.kind] += 1
        failure = fault.failure
        if self._listed[fault.topic] > _WITH_WHOLE_STACK:
            failure.frames, failure.message = (
                list(filter(None, [failure.place])),
                clipped(failure.message, 300),
            )
        self.faults[fault.position, fault.topic] = fault
        return True

    def to_json(self) -> dict[str, Any]:
        """The format is that of docs/scanning.md; keys may be added, and none changed."""
        return {
            "done": self._done,
            "unlisted": self.unlisted,
            "forms": self.shapes.to_json(),
            "ends": [[*axis, *astuple(ends)] for axis, ends in self.shapes.ends.items()],
            "batches": [self.smallest_batch, *self.largest],
            "classes": self.classes.fields,
            "faults": [
                {
                    "position": fault.position,
                    "kind": fault.kind,
                    "detail": fault.detail,
                    "type": fault.failure.type,
                    "message": fault.failure.message,
                    **_stored_attribution(fault.failure.attribution),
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
        self.shapes.absorb(stored["forms"])
        for path, axis, least, least_at, most, most_at in stored.get("ends", ()):
            self.shapes.stretch((path, axis), least, least_at)
            self.shapes.stretch((path, axis), most, most_at)
        smallest, size, positions = stored.get("batches", (0, 0, []))
        self.note_batches(smallest, (size, positions))
        self.classes.absorb(stored.get("classes", {}))
        faults = [
            Fault(
                entry["position"],
                entry["kind"],
                Failure(
                    entry["type"],
                    entry["message"],
                    [Frame(*f) for f in entry["frames"]],
                    _attribution_in(entry),
                ),
                entry["files"],
                entry["detail"],
            )
            for entry in stored["faults"]
        ]
        return [fault for fault in faults if self.add(fault)]


def _stored_attribution(found: Attribution | None) -> dict[str, str]:
    return (
        {"ours": found.text, "cause": found.cause, "basis": found.basis} if found else {"ours": ""}
    )


def _attribution_in(entry: dict[str, Any]) -> Attribution | None:
    """The first release stored only the text."""
    if not entry["ours"]:
        return None
    return Attribution(entry.get("cause", "probe"), entry.get("basis", "guessed"), entry["ours"])
