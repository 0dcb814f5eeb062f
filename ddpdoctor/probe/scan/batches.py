"""Have a scanner make one batch for the job's loop, so that the job's process loads nothing."""

from __future__ import annotations

import contextlib
import pickle
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ..core.process import process
from ..loaders import fork_server
from .assignment import Assignment
from .pool import Pool, Task

# The first batch may pass over this many times its size in samples that fail.
_SPARE = 3


class Made(NamedTuple):
    batch: Any
    # Those that each of its samples opened.
    files: list[list[str]]


@contextlib.contextmanager
def scanning(job: Assignment) -> Iterator[None]:
    with process.in_scan(job.facts.key), fork_server.default_start_method_kept():
        yield


def _answer(job: Assignment, task: Task) -> tuple[bytes, Any]:
    """The packed batch, if the task makes one; and the scanner's last word, if it got so far."""
    tasks, pieces = iter([task]), []
    with (
        scanning(job),
        contextlib.closing(Pool(job, 1).run(lambda: next(tasks, None), True)) as run,
    ):
        for _, (what, *details) in run:
            if what == "piece":
                pieces += details
            if what == "made":
                return b"".join(pieces), details[0]
            if what == "tick" and process.is_out_of_time():
                break
    return b"", None


def _unpacked(answer: tuple[bytes, list[list[str]]]) -> Made | None:
    with contextlib.suppress(Exception):
        return Made(pickle.loads(answer[0]), answer[1]) if answer[0] else None
    return None


def of_keys(job: Assignment, keys: Sequence[Any], size: int | None = None) -> Made | None:
    """Of all these; or of the first `size` that load. None if that fails in any way."""
    return _unpacked(_answer(replace(job, keys=keys, prints=""), ("make_batch", size or len(keys))))


def first(job: Assignment, size: int) -> Made | None:
    """Of a sampler that may draw any, or of a stream."""
    if job.facts.stream:
        return _unpacked(_answer(job, ("make_first_batch", 0, 1, size)))
    keys = [job.keys[n] for n in range(min(len(job.keys), size * (1 + _SPARE)))]
    return of_keys(job, keys, min(size, len(keys)))


def of_parcels(job: Assignment, parcels: list[bytes]) -> Made | None:
    """Of samples that a stream's scanner has kept."""
    return _unpacked(_answer(job, ("collate_parcels", 0, 1, parcels)))


def largest_among(job: Assignment, positions: list[int]) -> int | None:
    """The one that is largest once it is collated."""
    found: int | None = _answer(job, ("find_largest", positions))[1]
    return found
