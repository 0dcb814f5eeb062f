"""How the probe talks to the guard, which sees the job's system calls from outside."""

from __future__ import annotations

import contextlib
import os
import posix
import shlex
from typing import Literal

# A read of an absolute path ignores the folder's descriptor. With this one it is not trapped.
UNTRAPPED = -7007
# Nor is the listing of a folder into a buffer of this size.
UNTRAPPED_LISTING = 7007
LARGEST_COPY = 1 << 30
REQUEST_PREFIX = "/proc/ddpdoctor/"
Request = Literal[
    "probed",  # the probe has started in this interpreter
    "unreached",  # it cannot start, for this reason
    "place",  # the line that is about to start a program, as JSON
    "failed",  # something has failed here: look whether the scratch disk is full
    "watch",  # from now on, list the files that this process opens
    "own-tracer",  # this process will open many files, and should not queue behind others
]


def ask(request: Request, detail: str = "") -> None:
    """The guard has done it when this returns."""
    with contextlib.suppress(OSError, ValueError):
        posix.stat(f"{REQUEST_PREFIX}{request}/{detail}")


def too_large(path: str) -> str:
    return (
        f"the job changes {path}, which is too large to copy to the guard's scratch layer. "
        f"To let it really write there, add --allow-write {shlex.quote(os.path.dirname(path))} "
        "(the files in that folder are then unprotected)"
    )
