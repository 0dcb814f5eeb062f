"""Paths and source lines as a report shows them, and writing a file safely."""

from __future__ import annotations

import contextlib
import linecache
import os
import shutil
from pathlib import Path

from . import origin
from .evidence.base import Frame


def shown(path: str) -> str:
    """Relative to the job's working folder, where it is inside it."""
    inside = origin.folder().rstrip(os.sep) + os.sep
    return path.removeprefix(inside)


def place_text(place: Frame) -> str:
    """A library's file is named from its package on."""
    file = place.file if place.user else place.file.rpartition("-packages/")[2]
    return f"{shown(file)}:{place.line}"


def source_line(place: Frame | None) -> str:
    return origin.line_at(place, _line_on_disk) if place else ""


def _line_on_disk(place: Frame) -> str:
    return linecache.getline(place.file, place.line).strip()


def write_atomically(path: Path, content: bytes) -> None:
    """A kill at any moment leaves the old file or the new one. Links and permissions are kept."""
    path = path.resolve()
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        draft.write_bytes(content)
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()
