"""Recognise failures that the guard brought about, from its own record of what it denied."""

from __future__ import annotations

import errno
import os
import time

from ...evidence.base import Attribution
from ...protocol import guard
from ..core import attribution
from . import files


class Denied(PermissionError):
    """The guard cannot offer what the job asked for."""


def explain(error: BaseException) -> Attribution | None:
    if isinstance(error, Denied):
        return Attribution("guard", "seen", str(error.strerror))
    guard.ask("failed")
    view = files.view()
    if denial := view.denial_before(os.getpid(), time.monotonic()):
        return Attribution("guard", "seen", denial)
    # A plain write is not trapped, and this is how it fails on a file that was opened read-only.
    if isinstance(error, OSError) and error.errno == errno.EBADF and view.read_only:
        return Attribution("guard", "seen", guard.too_large(view.read_only[-1]))
    return None


def install() -> None:
    attribution.EXPLAINERS.add(explain)
