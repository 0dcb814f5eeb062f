"""In a scanner: collect a sample's stderr lines, its warnings, and errors that it swallows."""

from __future__ import annotations

import os
import re
import sys
import warnings
from collections import Counter
from collections.abc import Callable
from typing import Any

from ...evidence.base import Failure
from ...evidence.messages import without_colours
from ...evidence.scan import HIDDEN_DAMAGE, FaultKind
from ..core import frames
from ..core.process import process
from ..core.registry import Event

_ABOUT_CODE = (
    DeprecationWarning,
    PendingDeprecationWarning,
    FutureWarning,
    ResourceWarning,
    ImportWarning,
)
_KEPT_BYTES = 2000
# A progress bar, or a library's chatter as it starts.
_NOISE = re.compile(r"\r|it/s\]|^[IW]\d{4} |\b(INFO|DEBUG)\b")
_NAME_OR_NUMBER = re.compile(r"\S*[\d/'\"]\S*")
_SWALLOWED: tuple[FaultKind, str] = ("swallowed", "")
_MAX_MESSAGES, _MAX_GISTS = 8, 1000
SWALLOWING: Event[Callable[[], None]] = Event()
_heard: dict[tuple[FaultKind, str], Failure] = {}


def _gist(text: str) -> str:
    """What stays the same from sample to sample."""
    return " ".join(_NAME_OR_NUMBER.sub("", text).split())[:60]


def note_caught() -> None:
    """Called by the user's rewritten `except` clauses."""
    error = sys.exc_info()[1]
    if process.scanning and process.is_worker and error is not None and _SWALLOWED not in _heard:
        _heard[_SWALLOWED] = frames.describe(error)
        SWALLOWING.emit()


def note_hidden_damage(text: str) -> None:
    """A decoder has been told to make up what a file lacks."""
    _heard.setdefault(("warning", HIDDEN_DAMAGE), Failure("TruncatedImage", text, frames.stack()))


def _on_warning(message: Any, category: type, *details: Any, **more: Any) -> None:
    if not issubclass(category, _ABOUT_CODE) and len(_heard) < _MAX_MESSAGES:
        stack = [frame for frame in frames.stack() if not frame.file.endswith("warnings.py")]
        failure = Failure(category.__name__, without_colours(str(message)), stack)
        _heard.setdefault(("warning", _gist(failure.headline)), failure)


class Listener:
    def __init__(self) -> None:
        path = process.folder.note(f"stderr-{os.getpid()}")
        self._log = os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o600)
        os.unlink(path)
        self._shown = os.dup(2)
        os.dup2(self._log, 2)
        # For a sample that is tried alone, where no line is rarer than another.
        self.takes_every_line = False
        self._printed: Counter[str] = Counter()
        warnings.showwarning = _on_warning
        warnings.simplefilter("always", append=True)  # after the job's own filters

    def take(self) -> list[tuple[FaultKind, str, Failure]]:
        """The kind, gist and text of what was said since the last call."""
        for line in self._lines() if os.lseek(self._log, 0, os.SEEK_END) else ():
            _heard.setdefault(("warning", _gist(line)), Failure("", line))
        if not _heard:
            return []
        # Whatever else a sample says as it fails is about that failure.
        keys = [_SWALLOWED] if _SWALLOWED in _heard else list(_heard)
        messages = [(*key, _heard[key]) for key in keys]
        _heard.clear()
        return messages

    def _lines(self) -> list[str]:
        """Only the rarest line: a message may have many, and some come with every sample."""
        printed = os.pread(self._log, _KEPT_BYTES, 0)
        os.ftruncate(self._log, 0)
        os.write(self._shown, printed)
        lines = without_colours(printed.decode(errors="surrogateescape")).split("\n")
        said = [line.strip() for line in lines if line.strip() and not _NOISE.search(line)]
        for gist in set(map(_gist, said)):
            if gist in self._printed or len(self._printed) < _MAX_GISTS:
                self._printed[gist] += 1
        said.reverse()  # among equally rare lines, the last comes first
        said.sort(key=lambda line: self._printed[_gist(line)])
        return said if self.takes_every_line else said[:1]
