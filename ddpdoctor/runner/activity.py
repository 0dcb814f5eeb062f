"""Tell processes that work from processes that only wait, and measure what they use."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterable
from pathlib import Path

import psutil

from ..evidence.job import Usage

# Idle threads that poll use a little CPU too.
_BUSY_SHARE = 0.04
_BUSY_BYTES = 64 << 10
_WINDOW = 1.0


class Activity:
    def __init__(self, now: Callable[[], float]) -> None:
        self._now = now
        self._used: dict[int, tuple[float, int]] = {}
        self._sampled_at = self.last_busy = now()

    def sample(self, processes: Iterable[psutil.Process]) -> None:
        """`processes` is only read when a new sample is due."""
        now = self._now()
        if now - self._sampled_at < _WINDOW:
            return
        used = {}
        for process in processes:
            with contextlib.suppress(psutil.Error):
                used[process.pid] = (sum(process.cpu_times()[:2]), _bytes_moved(process))
        allowance = _BUSY_SHARE * (now - self._sampled_at)
        for pid, (cpu, moved) in used.items():
            cpu_before, moved_before = self._used.get(pid, (-1.0, 0))
            if cpu - cpu_before > allowance or moved - moved_before > _BUSY_BYTES:
                self.last_busy = now
        self._used, self._sampled_at = used, now

    def idle_seconds(self) -> float:
        return max(0.0, self._sampled_at - self.last_busy)


class UsageMeter:
    def __init__(self) -> None:
        self.scanned: dict[tuple[str, int], int] = {}
        self._started = self._due = time.monotonic()

    def take(self, processes: Callable[[], Iterable[psutil.Process]]) -> Usage | None:
        """A reading if one is due. They get rarer, so that a long run does not have too many."""
        now = time.monotonic()
        if now < self._due:
            return None
        self._due, memory = now + max(2 * _WINDOW, (now - self._started) / 50), 0
        for process in processes():
            with contextlib.suppress(psutil.Error):
                memory += _proportional_size(process)
        return Usage(memory, sum(self.scanned.values()))


def _proportional_size(process: psutil.Process) -> int:
    """Pages that workers share count once. Finding that out is slow for a large process."""
    resident = int(process.memory_info().rss)
    return (
        int(getattr(process.memory_full_info(), "pss", resident))
        if resident < 4 << 30
        else resident
    )


def traces_of_work(pid: int) -> tuple[str, ...]:
    """They change when the main thread touches new memory, reads or writes, and not as it spins."""
    thread, found = Path(f"/proc/{pid}/task/{pid}"), []
    with contextlib.suppress(OSError):
        found += (thread / "stat").read_text().rpartition(")")[2].split()[7:10:2]  # page faults
        found += (thread / "io").read_text().splitlines()[:2]
    return tuple(found)


def _bytes_moved(process: psutil.Process) -> int:
    with contextlib.suppress(psutil.Error, AttributeError, ValueError):  # gVisor misspells a field
        counters = process.io_counters()
        return int(counters.read_chars + counters.write_chars)
    return 0
