"""Start what the first job needs while ddpdoctor itself is still loading. It imports little."""

from __future__ import annotations

import contextlib
import subprocess
import sys
import threading
from collections.abc import Iterator

from . import PACKAGE
from .guard.readiness import guard_obstacle

_waiting_keepers: list[subprocess.Popen[bytes]] = []


def _start_keeper() -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        [sys.executable, "-B", "-m", f"{__package__}.keeper"],
        cwd=PACKAGE.parent,  # not the user's folder, whose modules could shadow ours
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        bufsize=0,
        start_new_session=True,
    )


@contextlib.contextmanager
def given() -> Iterator[None]:
    """The first job's keeper loads, and the guard is tried, while the caller prepares the run."""
    _waiting_keepers.append(_start_keeper())
    trial = threading.Thread(target=guard_obstacle)
    trial.start()
    try:
        yield
    finally:
        trial.join()
        while _waiting_keepers:
            with _waiting_keepers.pop() as unused:
                unused.kill()


def take_keeper() -> subprocess.Popen[bytes]:
    return _waiting_keepers.pop() if _waiting_keepers else _start_keeper()
