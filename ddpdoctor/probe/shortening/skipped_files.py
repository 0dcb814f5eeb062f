"""Supply the numbered checkpoint of an epoch that was skipped, when the job asks for it.

It is supplied only if that epoch would have written it, so that a wrong number still fails.
"""

from __future__ import annotations

import contextlib
import functools
import math
import os
import re
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import PurePath

from ...evidence.rehearsal import FileUse, Periodic
from ...protocol.log import Reader
from ..core import attribution, events
from ..core.process import process
from ..guard import files
from ..training.counters import counters


@dataclass
class Skip:
    loop: str
    began: float
    # Values of the loop's counter.
    played: list[int]
    skipped: range


_skips: list[Skip] = []
# When each file was written, or anything in each folder.
_written: dict[str, list[float]] = {}
_periodic: list[Periodic] = []
# Held while a file is supplied, which itself looks for files that are missing.
_supplying = threading.Lock()


def note_skip(skip: Skip) -> None:
    _skips.append(skip)


@functools.cache
def _log_reader() -> Reader:
    return Reader(process.folder.evidence)


def _earlier_names(path: str, skip: Skip) -> Iterator[tuple[int, dict[int, str]]]:
    """Read each number in the path as a skipped epoch, and give the played epochs' paths."""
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
    for record in _log_reader().read_new():
        if isinstance(record, FileUse) and record.is_write:
            for written in (record.path, *map(str, PurePath(record.path).parents)):
                _written.setdefault(written, []).append(record.time)
        elif isinstance(record, Periodic):
            _periodic.append(record)
    for position, skip in enumerate(_skips):
        # Only what this loop wrote counts: the 2 of `fold2` is no epoch.
        later = (other.began for other in _skips[position:] if other.began > skip.began)
        ended = min(later, default=math.inf)
        for epoch, names in _earlier_names(path, skip):
            wrote_in = [n for n, name in names.items() if _was_written(name, skip.began, ended)]
            if _would_write(epoch, wrote_in, skip):
                yield from (names[n] for n in reversed(wrote_in))


def _duplicate(source: str, path: str) -> None:
    """A folder appears whole or not at all, as another rank may be doing the same."""
    import shutil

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
    was_removed = files.view().locate(path) is None
    if was_removed or not files.is_protected(path):
        return False
    # The folder comes whole, since a native reader will not ask for its other files.
    folder = os.path.dirname(path)
    if not files.view().exists(folder) and _supply_numbered(folder):
        return True
    source = next(filter(files.view().exists, _stand_ins(path)), None)
    if source is not None:
        with contextlib.suppress(OSError):
            _duplicate(source, path)
    return files.view().exists(path)


@attribution.our_own_work()
def _supply(name: str) -> bool:
    if not _skips or _supplying.locked() or counters.depth or not counters.is_job() or not name:
        return False
    with _supplying:
        return files.is_data(name) and _supply_numbered(files.resolved(name))


def install() -> None:
    events.file_missing.add(_supply)
