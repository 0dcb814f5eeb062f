"""Count the forms that each field takes, and pick out the samples that are unlike the rest."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from ...evidence.scan import Aspect
from .signature import Field, Signature, fields_of

_LISTED = 10_000
_MAX_FORMS = 1000
_MAX_TABLES = 2000
# The share that one form needs in order to be the rule. Sizes often vary by design.
_USUAL_SHARE = {"size": 0.9}
_MAJORITY = 0.5


@dataclass
class Group:
    look: str
    count: int = 0
    positions: list[int] = field(default_factory=list)


@dataclass
class Odd:
    path: str
    aspect: Aspect
    usual: Group
    found: Group
    total: int


class ShapeCounts:
    def __init__(self) -> None:
        self._tables: dict[tuple[str, Aspect, Any], dict[Any, Group]] = {}

    def add(self, signature: Signature, positions: list[int]) -> None:
        counted = set()
        for item in fields_of(signature):
            for aspect, detail, form in _aspects(item):
                key, form = (item.path, aspect, str(detail)), str(form)
                if (key, form) not in counted:
                    counted.add((key, form))
                    self._count(key, form, _look(item), len(positions), positions)

    def _count(self, key: Any, form: Any, look: str, count: int, positions: list[int]) -> None:
        if key not in self._tables and len(self._tables) >= _MAX_TABLES:
            return
        table = self._tables.setdefault(key, {})
        if form not in table and len(table) >= _MAX_FORMS:
            form = "another"
        group = table.get(form) or table.setdefault(form, Group(look))
        group.count += count
        room = _LISTED if len(table) < 20 else _LISTED // 100
        group.positions += positions[: max(0, room - len(group.positions))]

    def first_of_each_size(self) -> list[int]:
        """The position of the first sample of each size, for the first field whose size varies."""
        tables = (
            t for (_, aspect, _), t in self._tables.items() if aspect == "size" and len(t) > 1
        )
        groups = next(tables, {}).values()
        return sorted(min(group.positions) for group in groups if group.positions)

    def to_json(self) -> list[dict[str, Any]]:
        return [
            {"field": list(key), "form": form, **vars(group), "positions": _runs(group.positions)}
            for key, table in self._tables.items()
            for form, group in table.items()
        ]

    def absorb(self, forms: list[dict[str, Any]]) -> None:
        for entry in forms:
            key = tuple(entry["field"])
            positions = [position for run in entry["positions"] for position in range(*run)]
            self._count(key, entry["form"], entry["look"], entry["count"], positions)

    def oddities(self) -> Iterator[Odd]:
        """A sample is named once, for the outermost way in which it differs."""
        named: set[int] = set()
        for odd in sorted(self._all(), key=lambda o: (o.aspect == "size", len(o.path))):
            fresh = sorted(set(odd.found.positions) - named)
            odd.found.count -= len(odd.found.positions) - len(fresh)
            odd.found.positions = fresh
            if fresh:
                named.update(fresh if odd.found.count < odd.total * 0.1 else ())
                yield odd

    def _all(self) -> Iterator[Odd]:
        for (path, aspect, _), table in self._tables.items():
            total = sum(group.count for group in table.values())
            missing = table.get("None") if aspect == "type" else None
            present = [group for group in table.values() if group is not missing]
            if not present:
                continue
            usual = max(present, key=lambda group: (group.count, group.look))
            if missing is not None:
                yield Odd(path, "none", usual, _merged([missing]), total)
            others = [group for group in present if group is not usual]
            share = usual.count / sum(group.count for group in present)
            if others and share >= _USUAL_SHARE.get(aspect, _MAJORITY):
                for groups in [others] if aspect in ("size", "keys") else [[g] for g in others]:
                    yield Odd(path, aspect, usual, _merged(groups), total)


def _runs(positions: list[int]) -> list[list[int]]:
    """As ranges, since the state is written every few seconds and most samples are alike."""
    listed = set(positions)
    following = {position + 1 for position in positions}
    return [list(run) for run in zip(sorted(listed - following), sorted(following - listed))]


def _merged(groups: list[Group]) -> Group:
    first = min(groups, key=lambda group: min(group.positions, default=0))
    look = first.look + (" and others" if len(groups) > 1 else "")
    positions = sorted(position for group in groups for position in group.positions)
    return Group(look, sum(group.count for group in groups), positions)


def _aspects(item: Field) -> Iterator[tuple[Aspect, Any, Any]]:
    yield "type", None, item.type
    if item.keys is not None:
        yield "keys", None, item.keys
    if item.shape is not None:
        yield "rank", item.type, len(item.shape)
    if item.dtype is not None:
        yield "dtype", item.type, item.dtype
    for axis, size in enumerate(item.shape or ()):
        yield "size", (item.type, len(item.shape or ()), axis), size


def _look(item: Field) -> str:
    if item.keys is not None:
        return f"{item.type} with {''.join(item.keys) or 'no keys'}"
    if item.type == "sequence" and item.shape:
        return f"sequence of {item.shape[0]}"
    shape = "" if item.shape is None else str(list(item.shape))
    return " ".join(filter(None, (item.type, shape, item.dtype)))
