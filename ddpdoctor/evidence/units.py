"""Sizes and counts as people write them."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import groupby


def size_text(size: float) -> str:
    units = ["bytes", "KiB", "MiB", "GiB", "TiB"]
    while size >= 1024 and len(units) > 1:
        size, units = size / 1024, units[1:]
    return f"{size:.1f}".removesuffix(".0") + f" {units[0]}"


def _plural(noun: str) -> str:
    return noun + ("es" if noun.endswith(("tch", "nch", "s")) else "s")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun if count == 1 else _plural(noun)}"


def numbered(noun: str, numbers: Iterable[int]) -> str:
    """As in "ranks 0-2, 5"."""
    ordered = sorted(set(numbers))
    runs = [[n for _, n in run] for _, run in groupby(enumerate(ordered), lambda p: p[1] - p[0])]
    text = ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return f"{_plural(noun) if len(ordered) > 1 else noun} {text}"
