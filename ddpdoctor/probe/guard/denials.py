"""Recognise failures that the guard brought about, from its own record of what it denied."""

from __future__ import annotations

import errno
import io
import linecache
import os
import re
import time
import traceback
from collections.abc import Iterator

from ...evidence.base import Attribution
from ...protocol import guard
from ..core import attribution
from ..introspect import descriptors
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
    is_unwritable = isinstance(error, OSError) and error.errno == errno.EBADF and view.read_only
    for path in _files_at_hand(error) if is_unwritable else ():
        if path in view.read_only:
            return Attribution("guard", "seen", guard.too_large(path))
    return None


def _files_at_hand(error: BaseException) -> Iterator[str]:
    """Those that are open, and those that a `with` statement closed as the error passed."""
    yield from map(descriptors.name_of, descriptors.all_open())
    for frame, line in traceback.walk_tb(error.__traceback__):
        words = re.findall(r"\w+", linecache.getline(frame.f_code.co_filename, line))
        for value in map(frame.f_locals.get, words):
            if isinstance(value, io.IOBase) and isinstance(getattr(value, "name", None), str):
                yield files.resolved(value.name)  # type: ignore[attr-defined]


def install() -> None:
    attribution.EXPLAINERS.add(explain)
