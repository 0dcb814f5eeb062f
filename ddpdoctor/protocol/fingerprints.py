"""Fingerprints of samples, kept on disk so that a scan's memory does not grow with its dataset.

There is a file for each likeness, with eight bytes at each sample's position, and zeros where a
sample has none. A third has lines of JSON: a position, its index and its file.
"""

from __future__ import annotations

from .plan import RunFolder

WIDTH = 8
# Only examples are named, so later positions need no line.
NAMED_BELOW = 1_000_000


def path(folder: RunFolder, name: str, part: str) -> str:
    """`part` is a likeness, or "names"."""
    return folder.note(f"prints-{name}.{part}")
