"""The job's parent. When its input closes, it ends every process below it and clears up.

That happens when ddpdoctor is done, and equally when ddpdoctor is killed.
Run as: python -m ddpdoctor.runner.keeper, with one line of JSON on its input. A second line
ends the processes and keeps the scratch folder.
"""

from __future__ import annotations

import contextlib
import ctypes
import json
import os
import resource
import select
import shutil
import signal
import subprocess
import sys
from typing import Any

import psutil

from ..protocol.leftovers import remove_shared_memory
from . import landlock

_SET_CHILD_SUBREAPER = 36
# These remove the job's shared memory and semaphores once the job is gone.
_CLEANERS = ("resource_tracker", "torch_shm_manager")
_CLEANER_SECONDS = 1.5


def main() -> None:
    orders = json.loads(sys.stdin.readline())
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
        signal.signal(number, lambda *_: sys.exit(1))
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # orphans stay below us
    try:
        job = _start(orders)
        _tell(pid=job.pid)
        while job.poll() is None and not select.select([sys.stdin], [], [], 0.05)[0]:
            pass
        if job.returncode is not None:
            _tell(status=job.returncode)
        if sys.stdin.readline():
            _end_descendants()
            _tell(ended=True)
            sys.stdin.read()
    except (OSError, subprocess.SubprocessError) as error:
        _tell(error=str(error))
    finally:
        for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
            signal.signal(number, signal.SIG_IGN)
        _end_descendants()
        remove(orders["folder"])


def _start(orders: dict[str, Any]) -> subprocess.Popen[bytes]:
    def confine() -> None:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "w") as score:
            score.write("1000")  # if memory runs out after all, the kernel takes the job first
        if orders["writable"] is not None:
            landlock.restrict_writes(orders["writable"])

    return subprocess.Popen(
        orders["command"],
        cwd=orders["cwd"],
        env=orders["environment"],
        stdin=subprocess.DEVNULL,
        stdout=sys.stderr,
        preexec_fn=confine,
        start_new_session=True,
    )


def _tell(**news: object) -> None:
    with contextlib.suppress(OSError):
        os.write(1, json.dumps(news).encode() + b"\n")


def _is_cleaner(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return any(name in " ".join(process.cmdline()) for name in _CLEANERS)
    return False


def _end_descendants() -> None:
    spare_cleaners = True
    for _ in range(100):  # a process may fork while its parent is being killed
        everyone = psutil.Process().children(recursive=True)
        if not everyone:
            return
        doomed = [p for p in everyone if not (spare_cleaners and _is_cleaner(p))]
        for process in doomed:
            with contextlib.suppress(psutil.Error):
                process.kill()
        psutil.wait_procs(doomed or everyone, timeout=_CLEANER_SECONDS)
        remove_shared_memory(process.pid for process in doomed)
        spare_cleaners = spare_cleaners and bool(doomed)


def remove(folder: str) -> None:
    for parent, folders, _ in os.walk(folder):
        for path in (os.path.join(parent, name) for name in folders):
            if not os.path.islink(path):
                with contextlib.suppress(OSError):
                    os.chmod(path, 0o700)
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main()
