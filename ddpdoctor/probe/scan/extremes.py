"""Choose the samples that are most likely to break a model, from what a sweep has counted."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from ...evidence.extremes import Extreme
from . import batches
from .assignment import Assignment
from .results import ScanResults

_LONGEST, _SHORTEST, _FORMS = 2, 2, 4


class Pick(NamedTuple):
    extreme: Extreme
    text: str
    # The first stands for them. `total` is how many there are of its kind.
    positions: list[int]
    total: int = 1
    detail: str = ""


def picks(job: Assignment, results: ScanResults, bad: set[int]) -> list[Pick]:
    """The longest comes first, as it also needs the most memory. Each sample is picked once."""
    longest, shortest = list(_longest(job, results)), list(_shortest(results))
    forms = [
        Pick("form", text, group.positions, group.count)
        for text, group in results.shapes.rare_forms()
    ]
    found: dict[int, Pick] = {}
    for kind, most in ((longest, 1), (forms, _FORMS), (shortest, _SHORTEST), (longest, _LONGEST)):
        room = len(found) + most
        for pick in kind:
            usable = [position for position in pick.positions if position not in bad]
            if usable and len(found) < room:
                found.setdefault(usable[0], pick._replace(positions=usable))
    return list(found.values())


def _longest(job: Assignment, results: ScanResults) -> Iterator[Pick]:
    for (path, _), ends in results.shapes.varying_sizes():
        yield Pick("longest", f"the longest {path}, of {ends.most:,}", [ends.most_at])
    size, positions = results.largest
    # Only collating shows the length of a text.
    if size > results.smallest_batch > 0 and results.shapes.has_text and not job.facts.stream:
        largest = batches.largest_among(job, positions)
        if largest is not None:
            yield Pick("longest", "the largest once it is collated", [largest])


def _shortest(results: ScanResults) -> Iterator[Pick]:
    for (path, _), ends in sorted(results.shapes.varying_sizes(), key=lambda item: item[1].least):
        if ends.least:
            yield Pick("shortest", f"the shortest {path}, of {ends.least:,}", [ends.least_at])
        else:
            group = results.shapes.empty_ones(path)
            positions = group.positions if group else [ends.least_at]
            yield Pick("shortest", f"an empty {path}", positions, group.count if group else 1)
