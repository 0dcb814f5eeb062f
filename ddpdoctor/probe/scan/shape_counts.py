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


@dataclass
class Ends:
    """The least and the greatest size along one axis, each with a position that has it."""

    least: int
    least_at: int
    most: int
    most_at: int


class ShapeCounts:
    def __init__(self) -> None:
        self._tables: dict[tuple[str, Aspect, Any], dict[Any, Group]] = {}
        # Apart from the tables, which stop telling sizes apart when there are many.
        self.ends: dict[tuple[str, int], Ends] = {}

    def add(self, signature: Signature, positions: list[int]) -> bool:
        """Whether it has a new form, or is longer or shorter than any before."""
        counted, is_new = set(), False
        for item in fields_of(signature):
            for axis, size in enumerate(item.shape or ()):
                is_new |= self.stretch((item.path, axis), size, positions[0])
            for aspect, detail, form in _aspects(item):
                key, form = (item.path, aspect, str(detail)), str(form)
                if (key, form) not in counted:
                    counted.add((key, form))
                    is_new |= aspect != "size" and form not in self._tables.get(key, ())
                    self._count(key, form, _look(item), len(positions), positions)
        return is_new

    def stretch(self, axis: tuple[str, int], size: int, position: int) -> bool:
        if axis not in self.ends and len(self.ends) >= _MAX_TABLES:
            return False
        ends = self.ends.setdefault(axis, Ends(size, position, size, position))
        is_beyond = not ends.least <= size <= ends.most
        ends.least, ends.least_at = min((ends.least, ends.least_at), (size, position), key=_size)
        ends.most, ends.most_at = max((ends.most, ends.most_at), (size, position), key=_size)
        return is_beyond

    def varying_sizes(self) -> list[tuple[tuple[str, int], Ends]]:
        """Those that vary most come first."""
        varying = [(axis, ends) for axis, ends in self.ends.items() if ends.least < ends.most]
        return sorted(varying, key=lambda item: item[1].least - item[1].most)

    @property
    def has_text(self) -> bool:
        return any("str" in table or "bytes" in table for table in self._tables.values())

    def empty_ones(self, path: str) -> Group | None:
        tables = (t for key, t in self._tables.items() if key[:2] == (path, "size"))
        return next((table["0"] for table in tables if "0" in table), None)

    def rare_forms(self) -> list[tuple[str, Group]]:
        """Apart from sizes, and the rarest first. Each comes with a description."""
        found = []
        for (path, aspect, _), table in self._tables.items():
            usual = max(table.values(), key=lambda group: group.count)
            if aspect != "size":
                found += [(f"{path} is {g.look}", g) for g in table.values() if g is not usual]
            if aspect == "type" and path.endswith((" is True", " is False")):
                field, _, value = path.rpartition(" is ")
                other = self._tables.get((f"{field} is {value == 'False'}", aspect, "None"), {})
                found += [(path, usual)] * any(g.count >= usual.count for g in other.values())
        return sorted(found, key=lambda item: item[1].count)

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

    def is_settled(self, total: int) -> bool:
        """All are alike so far, and any other form among the rest of `total` would be odd."""
        least = total * _USUAL_SHARE["size"]
        groups = (group for table in self._tables.values() for group in table.values())
        return bool(self._tables) and all(group.count >= least for group in groups)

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


def _size(end: tuple[int, int]) -> int:
    return end[0]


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
