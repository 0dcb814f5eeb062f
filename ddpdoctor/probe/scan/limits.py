"""In a scanner: hold samples and batches to the limits that the model has shown."""

from __future__ import annotations

import contextlib
import math
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ...evidence.extremes import Limit, Side
from ...evidence.job import NotExamined
from ...protocol import heartbeat
from ..core import frames
from ..core.process import process
from ..introspect import values
from . import fields
from .assignment import Assignment
from .collating import Collator

# Labels that are masked at random come out otherwise in so many loads. Once so many samples have
# stayed masked, the loads are spared.
_LOADS, _MASKED_FOR_GOOD = 12, 100
_unreadable: set[str] = set()


class Breach(NamedTuple):
    detail: str
    side: Side
    value: int


class LimitCheck:
    def __init__(self, job: Assignment, collator: Collator, beat: heartbeat.Heartbeat) -> None:
        self._limits, self._collator, self._heartbeat = job.limits, collator, beat
        self._facts, self._masked = job.facts, 0
        # Then a sample shows all that its batch will, and need not be collated.
        self._is_only_stacked = job.facts.default_collate or job.facts.is_idle

    def of_sample(self, position: int, sample: Any) -> list[Breach]:
        if not (self._limits and self._is_only_stacked):
            return []
        found = breaches(self._limits, sample, is_batch=False)
        return found if self._facts.stream else self._lasting(position, found)

    def of_batch(self, positions: list[int], batch: Any) -> Iterator[tuple[int, Breach]]:
        """Of one that the job's own function has collated."""
        for position in positions if breaches(self._limits, batch, is_batch=True) else ():
            yield from ((position, b) for b in self._lasting(position, self._alone(position)))

    def are_kept_by(self, samples: list[Any]) -> bool:
        """For many small ones at once. False if in doubt."""
        if not (self._limits and self._is_only_stacked):
            return True
        with contextlib.suppress(Exception):
            if self._facts.default_collate:
                return not breaches(self._limits, self._collator.call(samples), is_batch=True)
        return not any(breaches(self._limits, sample, is_batch=False) for sample in samples)

    def _alone(self, position: int) -> list[Breach]:
        with contextlib.suppress(Exception):
            self._heartbeat.beat(heartbeat.SAMPLE, position)
            sample = self._collator.load(position)
            if self._is_only_stacked:
                return breaches(self._limits, sample, is_batch=False)
            return breaches(self._limits, self._collator.call([sample]), is_batch=True)
        return []

    def _lasting(self, position: int, found: list[Breach]) -> list[Breach]:
        """Less those of labels that are masked at random."""

        def lasts(breach: Breach) -> bool:
            is_sure = breach.side != "masked" or self._masked > _MASKED_FOR_GOOD
            if not (is_sure or all(breach in self._alone(position) for _ in range(_LOADS))):
                return False
            self._masked += breach.side == "masked"
            return True

        return list(filter(lasts, found))


def breaches(limits: Sequence[Limit], data: Any, is_batch: bool) -> list[Breach]:
    """Of a batch; or of a sample whose fields would only be stacked."""
    found = {}
    with values.unobserved():
        for limit in limits:
            try:
                for field in fields.at(data, limit.path):
                    for side, value in _of_field(limit, field, is_batch):
                        found[limit.detail(side)] = Breach(limit.detail(side), side, value)
            except Exception as error:
                _note_unreadable(limit, error)
    return list(found.values())


def _note_unreadable(limit: Limit, error: Exception) -> None:
    if limit.identity in _unreadable:
        return
    _unreadable.add(limit.identity)
    if process.claim(f"unreadable-{zlib.crc32(ascii(limit.identity).encode())}"):
        what = f"{limit.field_name} of some samples, against {limit.layer}"
        process.emit(
            NotExamined(what, f"reading it raised {frames.describe(error).short_headline}")
        )


def _of_field(limit: Limit, field: Any, is_batch: bool) -> Iterator[tuple[Side, int]]:
    is_stacked = is_batch and fields.EACH not in limit.path
    if limit.kind == "length":
        shape = field.shape if values.is_array(field) else [values.length_of(field) or 0]
        axis = limit.axis - (not is_batch)
        if 0 <= axis < len(shape) and shape[axis] > limit.high and not isinstance(field, str):
            yield "above", int(shape[axis])
        return
    if limit.column is not None:
        if not values.is_array(field) or field.ndim != 1 + is_batch:
            return
        field = field[..., limit.column : limit.column + 1]
    outside = numbers_outside(field, limit.low, limit.high)
    wrong = [n for n in outside if n != limit.ignore_index and n not in limit.tolerated]
    if wrong and wrong[-1] > limit.high:
        yield "above", wrong[-1]
    if wrong and wrong[0] <= limit.high:
        yield "below", wrong[0]
    if limit.ignore_index is not None and _has_masked_row(field, limit.ignore_index, is_stacked):
        yield "masked", limit.ignore_index


def numbers_outside(field: Any, low: int | None, high: int) -> list[int]:
    """In order, and each once."""
    least = -math.inf if low is None else low
    if values.is_array(field):
        if not values.byte_size(field) or not _holds_numbers(field):
            return []
        lowest, highest = field.min().item(), field.max().item()
        if not (lowest < least or highest >= high + 1):
            return []
        # A narrow type cannot be compared with a number beyond its own range.
        is_wanted = (field < max(least, lowest)) | (field > min(high, highest))
        numbers = field[is_wanted].reshape(-1)
        numbers = [lowest, highest] if _is_constant(numbers) else numbers.tolist()
    else:
        numbers = field if isinstance(field, (list, tuple)) else [field]
        numbers = [n for n in numbers if values.number_type(n) in (int, float)]
    return sorted(
        {int(n) for n in set(numbers) if math.isfinite(n) and not least <= int(n) <= high}
    )


def _holds_numbers(array: Any) -> bool:
    return any(kind in str(array.dtype) for kind in ("int", "float"))


def _is_constant(array: Any) -> bool:
    return bool(values.byte_size(array) and array.min() == array.max())


def _has_masked_row(field: Any, ignored: int, is_stacked: bool) -> bool:
    """A single label that is ignored marks a sample as unlabelled, which is done on purpose."""
    if isinstance(field, list):
        return len(field) > 1 and all(type(n) is int and n == ignored for n in field)
    if not values.is_array(field) or math.prod(field.shape[is_stacked:]) < 2:
        return False
    if not (_holds_numbers(field) and field.min().item() <= ignored <= field.max().item()):
        return False
    is_ignored = field == ignored
    if not is_stacked:
        return bool(is_ignored.all())
    return bool(is_ignored.reshape(len(field), -1).all(1).any())
