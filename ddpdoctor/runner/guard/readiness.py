"""Whether the guard can work on this machine, found out by trying it once."""

from __future__ import annotations

import functools
import subprocess
import sys
import threading

from .. import PACKAGE
from . import landlock

_TRIAL_SECONDS = 60
_trying_guard = threading.Lock()


def guard_obstacle() -> str:
    """Why the guard cannot work here; empty if it can. Another thread may be finding out."""
    with _trying_guard:
        return _try_guard()


@functools.cache
def _try_guard() -> str:
    trial = [sys.executable, "-B", "-m", f"{__package__}.trial"]
    try:
        done = subprocess.run(
            trial, cwd=PACKAGE.parent, capture_output=True, text=True, timeout=_TRIAL_SECONDS
        )
    except subprocess.TimeoutExpired:
        return "a traced process hangs"
    return f"its trial ended with {done.returncode}" if done.returncode else done.stdout.strip()


def guard_in_force() -> str:
    if obstacle := guard_obstacle():
        return f"none, so no job is run ({obstacle})"
    backstop = "and Landlock" if landlock.is_usable() else "(this kernel has no Landlock)"
    return f"scratch layer {backstop}"
