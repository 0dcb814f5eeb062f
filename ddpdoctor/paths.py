"""Paths and source lines as a report shows them."""

from __future__ import annotations

import linecache
import os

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


def at(place: Frame | None) -> str:
    """To end a phrase with, if the place is known."""
    return f" at {place_text(place)}" if place else ""


def source_line(place: Frame | None) -> str:
    return origin.line_at(place, _line_on_disk) if place else ""


def _line_on_disk(place: Frame) -> str:
    return linecache.getline(place.file, place.line).strip()
