"""Work the limits out from what the first step did with the fields of its batch."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from ...evidence.base import Frame
from ...evidence.extremes import Limit
from ..core.process import process
from ..core.registry import Event
from ..introspect import values
from . import fields, limits

# A model shifts a sequence by a token, or adds one at either end.
_NEAR_LENGTH = 2
_USUAL_PADDING = -100
_MOST_LIMITS = 200


class Origin(NamedTuple):
    """Which batch an array was made from; and from which fields, if it still has their values."""

    loader: str
    number: int
    paths: frozenset[str] = frozenset()
    offset: int = 0
    is_exact: bool = True
    # Going by its place in memory, it is this column of a table.
    column: int | None = None
    # What has been added to each of its columns, so that they can share one table.
    offsets: tuple[int, ...] = ()


class Layer(NamedTuple):
    name: str
    place: Frame | None
    size: int
    low: int = 0
    is_loss: bool = False
    ignore_index: int | None = None


# Gets each array of a batch that is to be followed, and its origin.
FOLLOWERS: Event[Callable[[Any, Origin], None]] = Event()


@dataclass
class _Lesson:
    """What has been seen of one loader's batch."""

    arrays: list[tuple[str, Any]]
    count: int
    of_values: dict[str, Limit] = field(default_factory=dict)
    # The lengths at which each field was looked up in a table.
    looked_up: dict[str, set[int]] = field(default_factory=dict)
    # For each table of positions: how many it was asked for, and how many more it has.
    positions: dict[str, tuple[Layer, int, int]] = field(default_factory=dict)


class Learning:
    def __init__(self) -> None:
        self._lessons: dict[str, _Lesson] = {}
        self.has_model = False

    def note_model(self) -> None:
        """One whose layers can be watched has been built."""
        self.has_model = True

    @property
    def has_batch(self) -> bool:
        return bool(self._lessons)

    def note_batch(self, loader: str, arrays: Iterable[tuple[str, Any]], size: int) -> None:
        if loader not in self._lessons:
            self._lessons[loader] = _Lesson(list(arrays), size)

    def note_lookup(self, origin: Origin, indexes: Any, layer: Layer) -> None:
        """The indexes come from the batch's fields."""
        if layer.is_loss and process.plan.num_classes:
            return
        if not origin.offsets:
            self._note_values(origin, indexes, layer)
        elif indexes.shape[-1:] == (len(origin.offsets),):
            for column, offset in enumerate(origin.offsets):
                one = origin._replace(offset=origin.offset + offset, column=column)
                self._note_values(one, indexes[..., column], layer)

    def _note_values(self, origin: Origin, indexes: Any, layer: Layer) -> None:
        lesson, shift = self._lessons[origin.loader], origin.offset
        for path in origin.paths if len(lesson.of_values) < _MOST_LIMITS else ():
            lesson.looked_up.setdefault(path, set()).update(indexes.shape)
            limit = Limit(
                "class" if layer.is_loss else "index",
                path,
                layer.name,
                layer.place,
                layer.size,
                layer.low - shift,
                layer.size - 1 - shift,
                origin.is_exact,
                None if layer.ignore_index is None else layer.ignore_index - shift,
            )
            held = [array for name, array in lesson.arrays if name == path]
            is_fit = _fit(limit, held, indexes - shift if shift else indexes, origin.column)
            if is_fit and not (origin.offsets and limit.column is None):
                lesson.of_values.setdefault(limit.identity, limit)

    def is_a_length(self, loader: str, length: int) -> bool:
        return loader in self._lessons and bool(_axes_near(self._lessons[loader], length))

    def note_positions(self, loader: str, layer: Layer, length: int, room: int) -> None:
        self._lessons[loader].positions.setdefault(layer.name, (layer, length, room))

    def limits_of(self, loader: str) -> list[Limit]:
        lesson = self._lessons.get(loader)
        if lesson is None:
            return []
        tightest: dict[tuple[str, int], Limit] = {}
        for layer, length, room in lesson.positions.values():
            for path, axis, size in _axes_near(lesson, length)[:1]:
                limit = Limit(
                    "length", path, layer.name, layer.place, layer.size, None, size + room
                )
                known = tightest.setdefault((path, axis), replace(limit, axis=axis))
                if limit.high < known.high:
                    tightest[path, axis] = replace(limit, axis=axis)
        return [*lesson.of_values.values(), *tightest.values()]


def _fit(limit: Limit, held: list[Any], arrived: Any, likely_column: int | None) -> bool:
    """Narrow it to what reached the layer. False if the field holds much that is for others."""
    if len(held) == 1 and held[0].ndim == 2 and values.byte_size(arrived):
        rows, flat = held[0], arrived.reshape(-1).tolist()
        if len(flat) == len(rows) and rows.shape[1] > 1:
            columns = [n for n, column in enumerate(zip(*rows.tolist())) if list(column) == flat]
            columns = [likely_column] if likely_column in columns else columns
            if len(columns) != 1:
                return False
            limit.column, held = columns[0], [rows[:, columns[0]]]
    outside = {n for array in held for n in limits.numbers_outside(array, limit.low, limit.high)}
    taken_out = outside - set(limits.numbers_outside(arrived, limit.low, limit.high))
    taken_out -= {limit.ignore_index, _USUAL_PADDING}
    limit.is_exact &= not taken_out
    limit.tolerated = sorted(taken_out) + [_USUAL_PADDING] * (not limit.is_exact)
    return len(taken_out) <= 1


def _axes_near(lesson: _Lesson, length: int) -> list[tuple[str, int, int]]:
    """The path, axis and size of those that may have given this length, the likeliest first."""
    found: list[tuple[bool, int, int, str, int, int]] = []
    for path, array in lesson.arrays:
        shape = list(array.shape)
        of_samples = shape.index(lesson.count) if lesson.count in shape else -1
        for axis, size in enumerate(shape):
            is_of_samples = axis == of_samples and fields.EACH not in path
            if abs(size - length) <= _NEAR_LENGTH and not is_of_samples:
                is_looked_up = length in lesson.looked_up.get(path, ())
                found.append((not is_looked_up, abs(size - length), len(found), path, axis, size))
    return [entry[3:] for entry in sorted(found)]


learning = Learning()
