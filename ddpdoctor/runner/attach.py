"""Sample the processes of a running job. They are only read: never paused, signalled or changed."""

from __future__ import annotations

import contextlib
import os
import re
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import psutil

from ..errors import WrongUse
from ..evidence.attached import Role, Sampled
from ..evidence.base import Frame
from ..evidence.job import JobEnded
from ..evidence.view import Evidence
from ..protocol.stacks import make_frame
from . import machine, stacks
from .activity import traces_of_work

_SAMPLES = 8
_LAUNCHER = re.compile(r"torchrun|distributed\.(run|launch)|accelerate\b.*launch|deepspeed")
_STARTED_BY_PYTHON = re.compile(r"multiprocessing\.(spawn|forkserver)")
_HELPER = re.compile(r"resource_tracker|compile_worker|wandb")
_DEVICE_MAPPED = re.compile(rb"/dev/(nvidia|kfd|davinci|dxg)")
_CALLS = {
    "x86_64": {0: "read", 1: "write", 17: "pread", 45: "recv", 73: "flock", 257: "open"},
    "aarch64": {63: "read", 64: "write", 67: "pread", 207: "recv", 32: "flock", 56: "open"},
}


def _command(process: psutil.Process) -> str:
    with contextlib.suppress(psutil.Error):
        return " ".join(process.cmdline())
    return ""


def _is_python(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return "python" in os.path.basename(process.exe())
    return "python" in _command(process)


def _variable(process: psutil.Process, *names: str) -> int | None:
    with contextlib.suppress(psutil.Error):
        environment = process.environ()
        return next((int(environment[n]) for n in names if environment.get(n, "").isdigit()), None)
    return None


def _top(process: psutil.Process) -> psutil.Process:
    """The launcher, or else the first process, of the job that this one belongs to."""
    while (parent := process.parent()) and _is_python(parent):
        command, above = _command(process), _command(parent)
        is_child = command == above or _STARTED_BY_PYTHON.search(command)
        # Lightning's rank 0 starts the other ranks by running the script again.
        is_started_again = command.split()[1:] and command.endswith(above.split()[-1])
        if not (is_child or is_started_again or _LAUNCHER.search(above)):
            break
        process = parent
    return process


def _find(pid: int) -> list[psutil.Process]:
    try:
        top = _top(psutil.Process(pid))
        everyone = [top, *top.children(recursive=True)]
    except psutil.Error as error:
        hint = "In a container, use the number that `ps` shows inside it"
        raise WrongUse(f"no such process: {pid}", hint) from error
    found = [p for p in everyone if p.pid != os.getpid() and _is_python(p)]
    found = [p for p in found if not _HELPER.search(" ".join(_command(p).split()[:4]))]
    if not found:
        raise WrongUse(f"process {pid} is not Python, and has started no Python process")
    return found


def _system_call(pid: int) -> str:
    """The blocking calls that say something about the cause, with the file if there is one."""
    with contextlib.suppress(OSError, ValueError, IndexError):
        number, first, *_ = Path(f"/proc/{pid}/syscall").read_text().split()
        name = _CALLS.get(os.uname().machine, {}).get(int(number))
        if name is not None:
            file = "" if name == "open" else os.readlink(f"/proc/{pid}/fd/{int(first, 16)}")
            return f"{name}()" + (f" of {file}" if file.startswith("/") else "")
    return ""


def _has_device(pid: int) -> bool:
    with contextlib.suppress(OSError):
        return bool(_DEVICE_MAPPED.search(Path(f"/proc/{pid}/maps").read_bytes()))
    return False


class _Watched:
    def __init__(self, process: psutil.Process) -> None:
        self.process, self._began = process, time.monotonic()
        self._cpu, self._traces = self._cpu_seconds(), traces_of_work(process.pid)
        self._dumps: list[list[dict[str, Any]]] = []
        self._no_stack = ""

    def _cpu_seconds(self) -> float:
        with contextlib.suppress(psutil.Error):
            return float(sum(self.process.cpu_times()[:2]))
        return 0.0

    def sample(self) -> None:
        try:
            threads = stacks.dump(self.process.pid, "--nonblocking", "--locals")
        except stacks.NoStack as error:
            self._no_stack = str(error)
            return
        named = [thread for thread in threads if thread.get("thread_name") == "MainThread"]
        for thread in (named or threads[-1:])[:1]:
            # With --locals, py-spy puts the class before a method's name.
            frames = [{**f, "name": f["name"].rpartition(".")[2]} for f in thread["frames"]]
            self._dumps.append(frames[::-1])

    def _local(self, function: str, name: str) -> int | None:
        for frame in reversed(self._dumps[-1] if self._dumps else []):
            for variable in frame["locals"] or [] if frame["name"] == function else ():
                if variable["name"] == name and str(variable["repr"]).isdigit():
                    return int(variable["repr"])
        return None

    def _frames(self, dump: list[dict[str, Any]]) -> list[Frame]:
        folder = self.process.cwd()
        paths = [f["filename"] for f in dump]
        paths = [
            p if p.startswith("<") else os.path.normpath(os.path.join(folder, p)) for p in paths
        ]
        return [make_frame(p, f["line"], f["name"]) for p, f in zip(paths, dump, strict=True)]

    def _has_moved(self) -> bool:
        """By the user's lines and numbers; a library that polls changes its own all the time."""
        seen = set()
        for dump in self._dumps:
            own = [raw for raw, frame in zip(dump, self._frames(dump), strict=True) if frame.user]
            numbers = [
                v["repr"] for f in own for v in f["locals"] or [] if str(v["repr"]).isdigit()
            ]
            seen.add((*((f["filename"], f["line"]) for f in own), *numbers))
        return len(seen) > 1

    def result(self) -> Sampled:
        process, seconds = self.process, time.monotonic() - self._began
        share = (self._cpu_seconds() - self._cpu) / seconds
        record = Sampled(
            process.pid, process.ppid(), "rank", None, process.status(), seconds, share
        )
        record.world_size = _variable(process, "LOCAL_WORLD_SIZE") or 0
        record.system_call = _system_call(process.pid)
        if self._dumps:
            record.stack, record.has_moved = self._frames(self._dumps[-1]), self._has_moved()
            places = {tuple((f["filename"], f["line"]) for f in dump) for dump in self._dumps}
            record.is_still = len(places) == 1 and traces_of_work(process.pid) == self._traces
            record.has_device = _has_device(process.pid)
        else:
            record.no_stack = self._no_stack
        record.role, record.number = self._role(record.stack)
        return record

    def _role(self, stack: list[Frame]) -> tuple[Role, int | None]:
        functions = [frame.function for frame in stack]
        if "_worker_loop" in functions:
            return "worker", self._local("_worker_loop", "worker_id")
        if (spawned_as := self._local("_wrap", "i")) is not None:
            return "rank", spawned_as
        if _LAUNCHER.search(_command(self.process)) or "start_processes" in functions:
            return "launcher", None
        if "_bootstrap" in functions or _STARTED_BY_PYTHON.search(_command(self.process)):
            return "helper", None
        return "rank", _variable(self.process, "RANK", "SLURM_PROCID", "LOCAL_RANK") or 0


def sample(pid: int, seconds: float) -> Evidence:
    watched = [_Watched(process) for process in _find(pid)]
    with ThreadPoolExecutor(8) as pool:
        for number in range(_SAMPLES):
            time.sleep(seconds / (_SAMPLES - 1) if number else 0)
            list(pool.map(_Watched.sample, watched))
    records = []
    for entry in watched:
        with contextlib.suppress(psutil.Error):  # it has ended, so it does not hang
            records.append(entry.result())
    end = JobEnded("done")
    return Evidence("attach", f"process {pid}", [machine.describe(), *records, end])
