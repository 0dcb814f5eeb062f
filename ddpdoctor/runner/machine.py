"""What this container may use: CPUs, memory and shared memory, by cgroup v1 and v2."""

from __future__ import annotations

import functools
import math
import os
import subprocess
from collections.abc import Iterator
from pathlib import Path

import psutil

from ..evidence.job import Machine
from .guard.readiness import guard_in_force

_SHM = "/dev/shm"
_QUERY_SECONDS = 60


def _cgroup_folders(controller: str, root: Path) -> Iterator[Path]:
    """This process's groups and their ancestors, whose limits also apply."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        mount = root / "sys/fs/cgroup" / controllers
        own = Path(path.lstrip("/"))
        yield from (mount / part for part in (own, *own.parents))


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def _number(path: Path) -> int | None:
    text = _read(path).strip()
    return int(text) if text.isdigit() else None


def usable_cpus(root: Path = Path("/")) -> tuple[int, str]:
    has_affinity = hasattr(os, "sched_getaffinity")
    allowed = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
    limits = [(allowed, "CPU affinity" if allowed < (os.cpu_count() or 0) else "this machine")]
    for folder in _cgroup_folders("cpu", root):
        v1 = [_read(folder / f"cpu.cfs_{name}_us").strip() for name in ("quota", "period")]
        quota, period = _read(folder / "cpu.max").split() or v1
        if quota.isdigit() and period.isdigit():
            limits.append((math.ceil(int(quota) / int(period)), "cgroup quota"))
    return min(limits, key=lambda limit: limit[0])


@functools.cache
def _memory_caps(root: Path) -> list[tuple[Path, int]]:
    folders = _cgroup_folders("memory", root)
    caps = ((f, _number(f / "memory.max") or _number(f / "memory.limit_in_bytes")) for f in folders)
    return [(folder, cap) for folder, cap in caps if cap]


def memory(root: Path = Path("/")) -> tuple[int, int, str]:
    """The limit, how much of it is free, and what sets it."""
    system = psutil.virtual_memory()
    limit, free, source = system.total, system.available, "this machine"
    for folder, cap in _memory_caps(root):
        if cap >= system.total:
            continue
        # The page cache counts as used, but gives way.
        stats = dict(line.split() for line in _read(folder / "memory.stat").splitlines())
        held = ("total_rss", "total_shmem") if "total_rss" in stats else ("anon", "shmem")
        free = min(free, max(0, cap - sum(int(stats.get(name, 0)) for name in held)))
        if cap < limit:
            limit, source = cap, "cgroup limit"
    return limit, free, source


def shared_memory() -> tuple[int | None, int | None]:
    """The size of /dev/shm and how much is free; None where it has no limit of its own."""
    try:
        usage = psutil.disk_usage(_SHM)
    except OSError:
        return None, None
    return (usage.total, usage.free) if usage.total else (None, None)


def gpu_memory() -> int | None:
    """Of the smallest NVIDIA GPU here, if there is one."""
    query = ["nvidia-smi", "--query-gpu=memory.total", "--format=csv,noheader,nounits"]
    try:
        answer = subprocess.run(query, capture_output=True, text=True, timeout=_QUERY_SECONDS)
    except (OSError, subprocess.TimeoutExpired):
        return None
    sizes = [int(word) << 20 for word in answer.stdout.split() if word.isdigit()]
    return min(sizes) if sizes and not answer.returncode else None


def describe() -> Machine:
    limit, free, memory_source = memory()
    return Machine(*usable_cpus(), limit, memory_source, free, *shared_memory(), guard_in_force())
