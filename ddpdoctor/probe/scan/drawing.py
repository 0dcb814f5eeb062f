"""Where samples draw files at random, as a partner or a noise, go on to those a pass missed."""

from __future__ import annotations

import contextlib
import os
import random
import time
import zlib
from collections.abc import Callable
from itertools import accumulate

from ...evidence.job import NotExamined
from ..core.process import process
from .assignment import Findings
from .pool import Pool, Task
from .results import Fault, ScanResults

_BITS = 1 << 25
_LOADS_IN_A_TASK = 4
# Most datasets draw nothing, and should pay little for the question.
_FIRST_LOADS, _FIRST_SECONDS = 32, 2.0
# After so many loads with no new file, fewer than one load in a hundred would still find one.
_QUIET_LOADS, _SECONDS = 300, 20.0


class Drawing:
    def __init__(self, name: str) -> None:
        self._name, self._began = name, time.time()
        # A bit for each file, so that memory does not grow with the data.
        self._seen = bytearray()
        self._loads = self._loads_at_last_find = 0
        # Only what this run loaded here: another's samples would all seem to open new files.
        self._stretches: list[range] = []
        # The one that holds all the new files; empty until there is one.
        self._folder = ""

    def note_loaded(self, found: Findings) -> None:
        if found.files:
            self._seen = self._seen or bytearray(_BITS // 8)
            self._stretches.append(range(found.start, found.stop))
            self._mark(found.files)

    def go_on(self, pool: Pool, results: ScanResults, tick: Callable[[], bool]) -> list[Fault]:
        """Load samples again while they open new files. Returns what those files caused."""
        if not self._stretches:
            return []
        suspected = {path for fault in results.faults.values() for path in fault.files}
        choices, started, found = random.Random(0), process.now(), list[Fault]()
        ends = list(accumulate(map(len, self._stretches)))

        def next_task() -> Task | None:
            if self._has_found_all() or process.now() - started > _SECONDS:
                return None
            (stretch,) = choices.choices(self._stretches, cum_weights=ends)
            # Neighbours, as a dataset may keep one large shard open at a time.
            positions = stretch[choices.randrange(len(stretch)) :][:_LOADS_IN_A_TASK]
            return ("load_again", positions, results.full_topics())

        with contextlib.closing(pool.run(next_task, False)) as messages:
            for slot, (what, *details) in messages:
                is_in_vain = not self._folder and process.now() - started > _FIRST_SECONDS
                if what == "broken" or (what == "tick" and (is_in_vain or not tick())):
                    break
                if what == "done":
                    self._count(len(slot.task[1]), details[0].files)
                elif what in ("fault", "lost"):
                    # A suspect that fails once more, beside other files, is shown to be the cause.
                    read = details[0].files
                    if suspected.intersection(read) or any(map(self._is_new, read)):
                        found.append(details[0])
                        suspected.update(read)
        if self._folder and not self._has_found_all():
            what = f"some of the files that the samples of {self._name} draw at random"
            why = f"{self._loads:,} more loads still met new ones; scan {self._folder} as a folder"
            process.emit(NotExamined(what, why))
        return found

    def _has_found_all(self) -> bool:
        quiet = self._loads - self._loads_at_last_find
        return quiet >= (_QUIET_LOADS if self._folder else _FIRST_LOADS)

    def _count(self, loads: int, opened: set[str]) -> None:
        self._loads += loads
        for path in filter(self._was_there_before, filter(self._is_new, opened)):
            folder = os.path.dirname(os.path.abspath(path))
            self._folder = os.path.commonpath([self._folder or folder, folder])
            self._loads_at_last_find = self._loads
        self._mark(opened)

    def _mark(self, paths: set[str]) -> None:
        for byte, bit in map(_place_of, paths):
            self._seen[byte] |= bit

    def _is_new(self, path: str) -> bool:
        byte, bit = _place_of(path)
        return not self._seen[byte] & bit

    def _was_there_before(self, path: str) -> bool:
        """A cache or a temporary file that the samples themselves wrote is no draw."""
        try:
            return os.stat(path).st_mtime < self._began
        except OSError:
            return False


def _place_of(path: str) -> tuple[int, int]:
    byte, bit = divmod(zlib.crc32(os.fsencode(path)) % _BITS, 8)
    return byte, 1 << bit
