"""Tell when a stream that never ends has delivered all that it has.

Its generator must run in a loop with no exit, and every turn of that loop must have opened the
same files and given the same samples, in any order.
"""

from __future__ import annotations

import ast
import re
import sys
import time
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import FrameType, GeneratorType
from typing import Any

from ..introspect import source, values
from . import fingerprints

# Turns that pick their shard at random may be alike by chance, and so prove nothing.
_PICKING = re.compile(r"choices?|sample|rand\w*|integers|multinomial|uniform")
# Short rounds are repeated this long, since a fault may need many samples to build up.
_LEAST_SECONDS = 5.0


@dataclass
class _Turn:
    samples: int = 0
    content: int = 0
    files: set[str] = field(default_factory=set)


def _picks_at_random(loop: ast.stmt) -> bool:
    called = (ast.unparse(node.func) for node in ast.walk(loop) if isinstance(node, ast.Call))
    names = (name.rpartition(".")[2] for name in called)
    return any(_PICKING.fullmatch(name) and name != "randperm" for name in names)


class Rounds:
    def __init__(self, stream: Iterator[Any], least_seconds: float = _LEAST_SECONDS) -> None:
        self.stream, self._due = stream, time.monotonic() + least_seconds
        # The generator's, for as long as its turns are alike; and the line of its loop.
        self._frame: FrameType | None = None
        self._line = 0
        if isinstance(stream, GeneratorType):
            code = stream.gi_code
            loop = source.loop_without_exit(code.co_filename, code.co_firstlineno)
            if loop is not None and not _picks_at_random(loop):
                self._frame, self._line = stream.gi_frame, loop.lineno
        self._first: _Turn | None = None
        self._current: _Turn | None = None
        self._first_content: int | None = None
        self._has_variety = False
        # The samples of one round, once they have all come again.
        self.length = 0

    def take(self) -> Any:
        """The stream's next sample."""
        if self._frame is None:
            return next(self.stream)
        earlier = sys.gettrace()
        sys.settrace(self._on_call)
        try:
            sample = next(self.stream)
        finally:
            sys.settrace(earlier)
        self._note(sample)
        return sample

    def note_file(self, path: str) -> None:
        if self._current is not None:
            self._current.files.add(path)

    def _note(self, sample: Any) -> None:
        if self._current is None:
            return
        try:
            with values.unobserved():
                content = zlib.crc32(fingerprints.content_of(sample))
        except Exception:
            self._give_up()
            return
        self._first_content = content if self._first_content is None else self._first_content
        self._has_variety |= content != self._first_content
        self._current.samples += 1
        self._current.content += content

    def _on_call(self, frame: FrameType, event: str, argument: Any) -> Any:
        return self._on_line if frame is self._frame else None

    def _on_line(self, frame: FrameType, event: str, argument: Any) -> Any:
        if event == "line" and frame.f_lineno == self._line and frame is self._frame:
            self._begin_turn()
        return self._on_line

    def _begin_turn(self) -> None:
        ended, self._current = self._current, _Turn()
        if ended is None or not ended.samples:
            return
        if self._first is None:
            self._first = ended
        elif not (self._has_variety and self._is_repeat(ended, self._first)):
            self._give_up()
        elif time.monotonic() >= self._due:
            self.length = ended.samples

    @staticmethod
    def _is_repeat(later: _Turn, first: _Turn) -> bool:
        """It may have kept the files that it has read."""
        is_alike = (later.samples, later.content) == (first.samples, first.content)
        return is_alike and later.files <= first.files

    def _give_up(self) -> None:
        self._frame = self._current = None
