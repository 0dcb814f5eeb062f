"""Tell the probe which file a library opens in C, so that a finding can name it.

The guard diverts such files without this.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ..core.patching import Call, Patch, wrap
from . import files


def noting(note: Callable[[Any], None], position: int, keyword: str) -> Call:
    def call(real: Call, /, *args: Any, **kwargs: Any) -> Any:
        note(args[position] if len(args) > position else kwargs.get(keyword))
        return real(*args, **kwargs)

    return call


def note_opening(path: Any, mode: str | None) -> None:
    (files.note_overwrite if (mode or "r")[0] == "w" else files.note_read)(path)


def reading(module: str, target: str, position: int, keyword: str) -> Patch:
    """For a call that reads the file named by this argument. A method's `self` has position 0."""
    return wrap(module, target, noting(files.note_read, position, keyword))


def writing(module: str, target: str, position: int, keyword: str) -> Patch:
    return wrap(module, target, noting(files.note_overwrite, position, keyword))
