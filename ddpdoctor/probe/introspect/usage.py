"""A process's memory and CPU time, and their growth. Readings are 0 where there is no /proc."""

from __future__ import annotations

import contextlib
import io
import os
import posix

from ...protocol.guard import UNTRAPPED

_PAGE = os.sysconf("SC_PAGE_SIZE")
_TICKS = os.sysconf("SC_CLK_TCK")
# A rise so many times the one before it is no trend. An optimizer's first step makes one.
_ONE_OFF = 10
_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3


def _fields(pid: int, name: str) -> list[bytes]:
    """A scan asks many times a second, and the guard has nothing to divert here."""
    try:
        with io.FileIO(posix.open(f"/proc/{pid}/{name}", os.O_RDONLY, dir_fd=UNTRAPPED)) as file:
            return file.read().rpartition(b")")[2].split()
    except OSError:
        return []


def private_memory(pid: int) -> int:
    """Resident memory, less mapped files, which the kernel can take back."""
    fields = _fields(pid, "statm")
    return (int(fields[1]) - int(fields[2])) * _PAGE if fields else 0


def cpu_seconds(pid: int) -> float:
    return sum(map(int, _fields(pid, "stat")[11:13])) / _TICKS


def slope(seen: list[int], least: float) -> float:
    """The growth in each turn; 0 unless it grew through both of the last two thirds."""
    third = len(seen) // 3
    if third < 2:
        return 0.0
    lows = [min(seen[-n * third :][:third]) for n in (3, 2, 1)]
    latest = (lows[2] - lows[1]) / third
    slower = min((lows[1] - lows[0]) / third, latest)
    is_still_growing = min(seen[-2:]) > min(seen[-third - 1 : -third + 1])
    if slower < least or not is_still_growing:
        return 0.0
    return slower if latest > _ONE_OFF * slower else latest


def reuse_freed_memory() -> None:
    """glibc may hand a sample's buffers back to the kernel, and fault them in for the next.

    That costs a fifth of an image's time. These are the limits that glibc itself adapts up to.
    """
    import ctypes

    with contextlib.suppress(AttributeError):  # another C library
        ctypes.CDLL(None).mallopt(_MMAP_THRESHOLD, 32 << 20)
        ctypes.CDLL(None).mallopt(_TRIM_THRESHOLD, 64 << 20)
