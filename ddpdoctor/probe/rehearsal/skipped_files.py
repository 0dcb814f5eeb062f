"""Supply the numbered checkpoint of an epoch that was skipped, when the job asks for it.

Only one that the epoch would have written: a wrong number must still fail.
"""

from __future__ import annotations

import contextlib
import functools
import math
import os
import re
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import PurePath

from ...evidence.log import Reader
from ...evidence.rehearsal import FileUse, Periodic
from .. import blame, state
from ..guard import files
from . import clock


@dataclass
class Skip:
    loop: str
    began: float
    # Values of the loop's counter.
    played: list[int]
    skipped: range


skips: list[Skip] = []
# When each file was written, or anything in each folder.
_written: dict[str, list[float]] = {}
_periodic: list[Periodic] = []
_is_supplying = False


@functools.cache
def _news() -> Reader:
    return Reader(state.folder.evidence)


def _earlier_names(path: str, skip: Skip) -> Iterator[tuple[int, dict[int, str]]]:
    """Each epoch that the path may be named after, and its name in the epochs that were played."""
    for digits in re.finditer(r"\d+", path):
        start, end = path[: digits.start()], path[digits.end() :]
        for offset in (0, 1):
            epoch = int(digits[0]) - offset
            for width in (0, len(digits[0])) if epoch in skip.skipped else ():
                yield epoch, {n: f"{start}{n + offset:0{width}}{end}" for n in skip.played}


def _would_write(epoch: int, wrote_in: list[int], skip: Skip) -> bool:
    if len(wrote_in) > 1 and wrote_in == skip.played[-len(wrote_in) :]:
        return True
    return any(
        all(n % test.every == test.residue for n in (epoch, *wrote_in))
        for test in _periodic
        if wrote_in and test.every and test.loop == skip.loop
    )


def _was_written(path: str, began: float, ended: float) -> bool:
    return any(began <= time < ended for time in _written.get(path, ()))


def _stand_ins(path: str) -> Iterator[str]:
    for record in _news().read_new():
        if isinstance(record, FileUse) and record.is_write:
            for written in (record.path, *map(str, PurePath(record.path).parents)):
                _written.setdefault(written, []).append(record.time)
        elif isinstance(record, Periodic):
            _periodic.append(record)
    for position, skip in enumerate(skips):
        # Only what this loop wrote counts: the 2 of `fold2` is no epoch.
        later = (other.began for other in skips[position:] if other.began > skip.began)
        ended = min(later, default=math.inf)
        for epoch, names in _earlier_names(path, skip):
            wrote_in = [n for n, name in names.items() if _was_written(name, skip.began, ended)]
            if _would_write(epoch, wrote_in, skip):
                yield from (names[n] for n in reversed(wrote_in))


def _duplicate(source: str, path: str) -> None:
    """Whole or not at all, as another rank may be doing the same."""
    os.makedirs(os.path.dirname(path), exist_ok=True)
    if not os.path.isdir(source):
        os.link(source, path)
        return
    draft = os.path.join(os.path.dirname(path), f".ddpdoctor-{os.getpid()}")
    try:
        shutil.copytree(source, draft, symlinks=True, copy_function=os.link)
        os.rename(draft, path)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _supply_numbered(path: str) -> bool:
    was_removed = files.layer.locate(path) is None
    if was_removed or files.layer.passes_through(path):
        return False
    # The folder comes whole, since a native reader will not ask for its other files.
    folder = os.path.dirname(path)
    if not files.layer.exists(folder) and _supply_numbered(folder):
        return True
    source = next(filter(files.layer.exists, _stand_ins(path)), None)
    if source is not None:
        with contextlib.suppress(OSError):
            _duplicate(source, path)
    return files.layer.exists(path)


@blame.our_own_work()
def _supply(name: str) -> bool:
    global _is_supplying
    if not skips or _is_supplying or clock.depth or not clock.is_job() or not name:
        return False
    _is_supplying = True
    try:
        return files.is_data(name) and _supply_numbered(files.resolved(name))
    finally:
        _is_supplying = False


def install() -> None:
    files.supply_missing = _supply
