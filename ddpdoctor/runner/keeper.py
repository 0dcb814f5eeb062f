"""The job's parent and tracer. When its input closes, it ends every process below it and clears up.

That happens when ddpdoctor is done, and equally when ddpdoctor is killed.
Run as: python -m ddpdoctor.runner.keeper, with one line of JSON on its input. Further lines are
orders: `end` ends the processes and keeps the scratch folder; `lend PID` lets go of a hung
process, so that py-spy can trace it, until `reclaim PID`.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import json
import os
import resource
import select
import signal
import sys
import time
from pathlib import Path
from typing import Any, NoReturn

import psutil

from ..evidence.base import decode
from ..protocol.leftovers import remove_folder
from ..protocol.plan import Plan, RunFolder
from .guard import landlock, seccomp
from .guard.judge import Guard
from .guard.ptrace import ALL_THREADS

_SET_CHILD_SUBREAPER = 36
_ENDING_SIGNALS = (signal.SIGTERM, signal.SIGHUP, signal.SIGINT)
_TICK_SECONDS = 0.05
# A process that waits for a dead network disk cannot be killed.
_DYING_SECONDS = 30.0


class _Ended(BaseException):
    """Raised in a signal's handler, to get out of the wait for the job."""


class Keeper:
    def __init__(self, orders: dict[str, Any]) -> None:
        self._orders, self._folder = orders, RunFolder(orders["folder"])
        self._plan: Plan = decode(Path(self._folder.plan).read_bytes())
        self._guard = Guard(self._folder, self._plan)
        self._is_in_tick = False

    def run(self) -> None:
        try:
            with contextlib.suppress(_Ended):
                self._follow_job()
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
            for number in (*_ENDING_SIGNALS, signal.SIGALRM):
                signal.signal(number, signal.SIG_IGN)
            self._guard.tracer.kill_all()  # gVisor does not hand orphans to us
            _end_descendants()
            self._guard.layer.clear_up()

    def _follow_job(self) -> None:
        tracer = self._guard.tracer
        job = tracer.start(self._become_job)
        signal.signal(signal.SIGALRM, self._tick)
        _tell(pid=job.pid)
        most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        with contextlib.suppress(ValueError):  # it holds one for each process of the job
            resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
        # It must repeat by itself: a signal that comes just before a wait begins does not end it.
        signal.setitimer(signal.ITIMER_REAL, _TICK_SECONDS, _TICK_SECONDS)
        with contextlib.suppress(ChildProcessError):
            while True:
                ended = tracer.step()
                if ended is not None and ended[0] == job.pid:
                    complaint = job.complaint()
                    _tell(**{"error": complaint} if complaint else {"status": ended[1]})
        while True:
            signal.pause()

    def _become_job(self) -> NoReturn:
        for number in (*_ENDING_SIGNALS, signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(number, signal.SIG_DFL)
        # With a session of its own the group would be an orphan, and gVisor hangs such a group up
        # if one member ends while another is stopped, as a scanner is on its way to its tracer.
        os.setpgid(0, 0)
        Path(self._folder.top_flag(os.getpid())).touch()
        os.chdir(self._orders["cwd"])
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with contextlib.suppress(OSError):
            # If memory runs out after all, the kernel takes the job first.
            Path("/proc/self/oom_score_adj").write_text("1000")
        if landlock.is_usable():
            caches = map(os.path.dirname, self._plan.caches)
            landlock.restrict_writes([self._folder.root, *self._plan.writable, *caches])
        seccomp.load(seccomp.program(self._guard.trapped))
        command = self._orders["command"]
        os.execvpe(command[0], command, self._orders["environment"])

    def _tick(self, *_: object) -> None:
        if self._is_in_tick:
            return
        self._is_in_tick = True
        while select.select([0], [], [], 0)[0]:
            order, _space, pid = _line().decode().partition(" ")
            if order == "lend":
                self._guard.tracer.lend(int(pid), functools.partial(_wake, int(pid)))
            elif order == "reclaim":
                self._guard.tracer.reclaim(int(pid))
            else:
                raise _Ended
        self._is_in_tick = False


def main() -> None:
    orders = json.loads(_line())
    for number in _ENDING_SIGNALS:
        signal.signal(number, lambda *_: sys.exit(1))
    ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # orphans stay below us
    try:
        Keeper(orders).run()
        _tell(ended=True)
        sys.stdin.buffer.read()
    except OSError as error:
        _tell(error=str(error))
    finally:
        remove_folder(orders["folder"])


def _wake(pid: int) -> None:
    os.kill(pid, signal.SIGCONT)  # py-spy cannot read a stopped process
    _tell(lent=True)


def _line() -> bytes:
    """Unbuffered, so that `select` knows whether there is another."""
    with open(0, "rb", buffering=0, closefd=False) as orders:
        return orders.readline().strip()


def _tell(**news: object) -> None:
    with contextlib.suppress(OSError):
        os.write(1, json.dumps(news).encode() + b"\n")


def _end_descendants() -> None:
    deadline = time.monotonic() + _DYING_SECONDS
    with contextlib.suppress(ChildProcessError):
        while time.monotonic() < deadline:  # a process may fork while its parent is being killed
            for process in psutil.Process().children(recursive=True):
                with contextlib.suppress(psutil.Error):
                    process.kill()
            while os.waitpid(-1, ALL_THREADS | os.WNOHANG)[0]:
                pass
            time.sleep(0.005)


if __name__ == "__main__":
    main()
    os._exit(0)  # the runner is waiting, and Python's shutdown has nothing left to do
