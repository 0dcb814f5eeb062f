"""Tell when a stream that never ends has delivered all that it has.

Its generator must run in a loop with no exit, and every turn of that loop must have given the
same samples, in any order, and opened no new file.
"""

from __future__ import annotations

import ast
import re
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from types import FrameType, GeneratorType
from typing import Any

from ..introspect import source, values

# Turns that pick their shard at random may be alike by chance, and so prove nothing.
_PICKING = re.compile(r"choices?|sample|rand\w*|integers|multinomial|uniform")
# Short rounds are repeated this long, since a fault may need many samples to build up.
_LEAST_SECONDS = 5.0
# Of a longer first turn, an even share of the digests is kept.
_MOST_KNOWN = 100_000
# In the place of a sample that has come before, so that its faults count once.
REPEAT = object()


@dataclass
class _Turn:
    samples: int = 0
    content: int = 0


def _picks_at_random(loop: ast.stmt) -> bool:
    called = (ast.unparse(node.func) for node in ast.walk(loop) if isinstance(node, ast.Call))
    names = (name.rpartition(".")[2] for name in called)
    return any(_PICKING.fullmatch(name) and name != "randperm" for name in names)


def _may_change_course(loop: ast.stmt) -> bool:
    """Whether a count of its turns is tested or divided, as for data that only late epochs get."""
    moved = [node.target for node in getattr(loop, "body", ()) if isinstance(node, ast.AugAssign)]
    counts = set(map(ast.unparse, [*moved, *([loop.target] if isinstance(loop, ast.For) else [])]))
    deciding = (
        node
        for node in ast.walk(loop)
        if isinstance(node, (ast.Compare, ast.Subscript))
        or isinstance(getattr(node, "op", None), (ast.FloorDiv, ast.Div, ast.Mod))
    )
    parts = (part for node in deciding for part in ast.walk(node))
    return any(isinstance(p, (ast.Name, ast.Attribute)) and ast.unparse(p) in counts for p in parts)


class Rounds:
    def __init__(self, stream: Iterator[Any], least_seconds: float = _LEAST_SECONDS) -> None:
        self.stream, self._due = stream, time.monotonic() + least_seconds
        # The generator's, for as long as its turns are alike; and the line of its loop.
        self._frame: FrameType | None = None
        self._line = 0
        if isinstance(stream, GeneratorType):
            code = stream.gi_code
            loop = source.loop_without_exit(code.co_filename, code.co_firstlineno)
            if loop is not None and not (_picks_at_random(loop) or _may_change_course(loop)):
                self._frame, self._line = stream.gi_frame, loop.lineno
        self._first: _Turn | None = None
        self._current: _Turn | None = None
        # The first turn's digests that are a multiple of `_every`.
        self._known: set[int] = set()
        self._every = 1
        self._files: set[str] = set()
        # The samples of one round and the sum of their digests, once they have all come again.
        self.length = self.content = 0

    def take(self) -> Any:
        """The stream's next sample, or `REPEAT`."""
        if self._frame is None:
            return next(self.stream)
        earlier = sys.gettrace()
        sys.settrace(self._on_call)
        try:
            sample = next(self.stream)
        finally:
            sys.settrace(earlier)
        return REPEAT if self._has_come_before(sample) else sample

    def note_file(self, path: str) -> None:
        if self._frame is not None and self._first is None:
            self._files.add(path)
        elif path not in self._files:
            self._give_up()

    def _has_come_before(self, sample: Any) -> bool:
        turn = self._current
        if turn is None:
            return False
        try:
            digest = values.digest(sample)
        except Exception:
            self._give_up()
            return False
        turn.samples, turn.content = turn.samples + 1, turn.content + digest
        if self._first is None:
            self._remember(digest)
            return False
        if digest % self._every == 0 and digest not in self._known:
            self._give_up()
        return self._current is not None

    def _remember(self, digest: int) -> None:
        if digest % self._every == 0:
            self._known.add(digest)
        if len(self._known) > _MOST_KNOWN:
            self._every *= 2
            self._known = {each for each in self._known if each % self._every == 0}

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
        first = self._first = self._first or ended
        # Samples that are all equal tell nothing of where the stream is.
        if len(self._known) < 2 or (ended.samples, ended.content) != (first.samples, first.content):
            self._give_up()
        elif ended is not first and time.monotonic() >= self._due:
            self.length, self.content = ended.samples, ended.content

    def _give_up(self) -> None:
        self._frame = self._current = None
