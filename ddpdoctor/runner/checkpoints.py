"""Measure the checkpoints that an attempt has left, and count those that the real job would."""

from __future__ import annotations

import contextlib
import mmap
import os
import re
import shutil
from collections import defaultdict
from pathlib import Path

from ..evidence.base import Record
from ..evidence.full_size import STUB, Checkpoints, Saving, ShapeOnly
from ..evidence.rehearsal import FileUse
from ..protocol.plan import RunFolder
from ..protocol.view import View
from .attempt import Attempt

_NUMBER = re.compile(r"\d+(?:\.\d+)?")
_STUB = re.compile(re.escape(STUB) + rb"(\d{16})")


def _real_size(path: str, has_stubs: bool) -> int:
    status = os.stat(path)
    is_sparse = status.st_blocks * 512 < status.st_size // 2
    if not has_stubs or is_sparse or not status.st_size:
        return status.st_size
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return status.st_size + sum(map(int, _STUB.findall(content)))


def _count(saves: list[Saving], left: int, is_any_removed: bool) -> int | None:
    """Of one line's saves under one name, of which so many are left."""
    last = saves[-1]
    if last.kept is not None:
        return min(last.kept, last.times or last.kept)
    if is_any_removed:
        return left
    numbers = {float(number) for number in _NUMBER.findall(last.path)}
    has_counter = any(abs(number - count) <= 1 for number in numbers for count in last.counters)
    is_overwritten = len({save.path for save in saves}) < len(saves)
    is_numbered = left > 1 or (numbers and (has_counter or last.is_by_trainer))
    return left if is_overwritten or not is_numbered else last.times and max(last.times, left)


def _checkpoint_of(path: str, made: set[str]) -> str:
    """The files in a numbered folder that the job has made are one checkpoint."""
    folder = os.path.dirname(path)
    return folder if folder in made and _NUMBER.search(os.path.basename(folder)) else path


def kept_by(result: Attempt, folder: RunFolder) -> list[Record]:
    view, has_stubs = View(folder), bool(result.of(ShapeOnly))
    with contextlib.closing(view.journal):
        view.refresh()
    by_name: dict[str, list[Saving]] = defaultdict(list)
    made = set(result.end.diverted)
    for save in result.of(Saving):
        by_name[_NUMBER.sub("N", _checkpoint_of(save.path, made))].append(save)
    places = {use.path: use.place for use in result.of(FileUse) if use.is_write}
    found: list[Record] = []
    for saves in by_name.values():
        sizes: dict[str, int] = {}
        for save in saves:
            with contextlib.suppress(OSError):
                sizes[save.path] = _real_size(view.locate(save.path) or "", has_stubs)
        if not sizes:
            continue
        # Files that differ only in their rank or shard are parts of one checkpoint.
        moments = {save.moment for save in saves if save.path in sizes}
        is_any_removed = len(sizes) < len({save.path for save in saves})
        own = [save for save in saves if save.rank == saves[0].rank]
        left = min(len(moments), len(sizes))
        parent = next(parent for parent in Path(saves[0].path).parents if os.path.isdir(parent))
        found.append(
            Checkpoints(
                _checkpoint_of(own[-1].path, made),
                sum(sizes.values()) // left,
                _count(list({save.moment: save for save in own}.values()), left, is_any_removed),
                places.get(own[-1].path),
                os.stat(parent).st_dev,
                shutil.disk_usage(parent).free,
            )
        )
    return found
