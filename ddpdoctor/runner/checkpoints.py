"""Measure the checkpoints that an attempt has left, and count those that the real job would."""

from __future__ import annotations

import contextlib
import math
import mmap
import os
import re
import shutil
from collections import defaultdict
from dataclasses import replace
from itertools import groupby, pairwise
from pathlib import Path

from ..evidence.base import Record
from ..evidence.full_size import STUB, Checkpoints, Saving, ShapeOnly
from ..evidence.rehearsal import FileUse, Stepped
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


def _is_in_names(site: str, saves: list[Saving]) -> bool:
    def carries(save: Saving, offset: int) -> bool:
        numbers = map(float, _NUMBER.findall(save.path))
        return site in save.counters and save.counters[site].value + offset in numbers

    return any(all(carries(save, offset) for save in saves) for offset in (0, 1, -1))


def _period(site: str, saves: list[Saving]) -> int:
    """In turns of this counter; 0 if the saves keep to none, as those of the best models do."""
    states = [save.counters[site] for save in saves if site in save.counters]
    if common := set.intersection(*(set(state.periods) for state in states)):
        # Every test holds at first, and a name may have a small number by chance.
        return max(common) if len(states) > 1 or states[0].value > 2 else 0
    turns = [turn for turn, _ in groupby(state.turn for state in states)]
    return int(len(turns) > 1 and all(b - a == 1 or b < a for a, b in pairwise(turns)))


def count_in_real_job(saves: list[Saving], left: int, is_any_removed: bool) -> int | None:
    """From one rank's saves under one name, of which so many are left. None if there is no end."""
    last = saves[-1]
    if not _NUMBER.search(last.path) or (left == 1 and len(saves) > 1):
        return left
    if last.is_by_trainer or is_any_removed:
        return last.kept if last.is_by_trainer else left
    sites = [site for site in last.counters if _is_in_names(site, saves)]
    if not sites and left == len(saves) > 1:  # it is named after the time or a metric
        sites = list(last.counters)
    counts = [
        (turns := last.counters[site].turns) and max(left, turns // period)
        for site in sites
        if (period := _period(site, saves))
    ]
    is_in_last_turn = any(last.counters[s].value + 1 == last.counters[s].turns for s in sites)
    if not counts and is_in_last_turn and left > 1:  # that one need not keep to the period
        earlier = count_in_real_job(saves[:-1], left - 1, is_any_removed)
        return earlier and earlier + 1
    return min(filter(None, counts), default=None) if counts else left


def checkpoint_names(saves: list[Saving], made: set[str]) -> dict[str, str]:
    """Of each file. A numbered folder that the job makes and fills in one go is one checkpoint.

    One that it keeps writing to is that of a run, numbered by the time or the trial.
    """
    moments: dict[tuple[str, int], set[int]] = defaultdict(set)
    for save in saves:
        moments[os.path.dirname(save.path), save.rank].add(save.moment)
    numbered = {folder for folder in made if _NUMBER.search(os.path.basename(folder))}
    whole = numbered - {folder for (folder, _), seen in moments.items() if len(seen) > 1}
    folders = {save.path: os.path.dirname(save.path) for save in saves}
    return {path: folder if folder in whole else path for path, folder in folders.items()}


def _folders_of_runs(result: Attempt, view: View) -> set[str]:
    """Those that were made before the first step, and saved to after it."""
    began = min((step.time for step in result.of(Stepped)), default=math.inf)
    later = {os.path.dirname(save.path) for save in result.of(Saving) if save.time > began}
    return {folder for folder in later if view.folders_made_at.get(folder, math.inf) < began}


def _latest_size(saves: list[Saving], sizes: dict[str, int]) -> int:
    """An early checkpoint may still lack the optimizer's state."""
    present = [save for save in saves if save.path in sizes]
    latest = {save.rank: save.moment for save in present}
    return sum(map(sizes.__getitem__, {s.path for s in present if s.moment == latest[s.rank]}))


def kept_by(result: Attempt, folder: RunFolder) -> list[Record]:
    view, has_stubs = View.as_it_is_now(folder), bool(result.of(ShapeOnly))
    by_name: dict[str, list[Saving]] = defaultdict(list)
    made = set(result.end.diverted) - _folders_of_runs(result, view)
    names = checkpoint_names(result.of(Saving), made)
    for save in result.of(Saving):
        by_name[_NUMBER.sub("N", names[save.path])].append(save)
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
        own = list({save.moment: save for save in saves if save.rank == saves[0].rank}.values())
        present = {names[path] for path in sizes}
        is_any_removed = any(names[save.path] not in present for save in saves)
        left = len({names[save.path] for save in own} & present) or 1
        parent = next(parent for parent in Path(saves[0].path).parents if os.path.isdir(parent))
        named = [replace(save, path=os.path.relpath(save.path, parent)) for save in own]
        count = count_in_real_job(named, left, is_any_removed)
        found.append(
            Checkpoints(
                names[own[-1].path],
                _latest_size(saves, sizes),
                count,
                places.get(own[-1].path),
                os.stat(parent).st_dev,
                shutil.disk_usage(parent).free,
                own[-1].may_delete and count != left,
                os.stat(parent).st_dev == os.stat("/").st_dev,
            )
        )
    return found
