"""Count the bytes that are held on a device, as its allocator would."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ...evidence.full_size import PARTS, Part

# CUDA's caching allocator rounds each request up to a multiple of this.
_GRANULE = 512
_MOMENTS = 120


class Block:
    """One allocation. What it is for may be learnt long after it was made."""

    __slots__ = ("born", "is_float32", "part", "size")

    def __init__(self, part: Part, born: int, is_float32: bool) -> None:
        self.part, self.born, self.is_float32, self.size = part, born, is_float32, 0


class Ledger:
    """Its history is kept for one window at a time, such as a training step."""

    def __init__(self, locate: Callable[[], Any] = lambda: None) -> None:
        self._locate = locate
        self._live: set[Block] = set()
        self.changes: list[tuple[Block, int]] = []
        self.total = self.peak = self.highest = self.blocks_made = 0
        self.peak_place: Any = None
        # The peak between each two calls of `mark`, and the one since the last.
        self._highs = [0]

    def add(self, size: int, part: Part, is_float32: bool = False) -> Block:
        self.blocks_made += 1
        block = Block(part, self.blocks_made, is_float32)
        self._live.add(block)
        self.resize(block, size)
        return block

    def resize(self, block: Block, size: int) -> None:
        change = -(-size // _GRANULE) * _GRANULE - block.size
        if not change:
            return
        block.size += change
        self.total += change
        self.changes.append((block, change))
        if self.total > self._highs[-1]:
            self._highs[-1] = self.total
        if self.total > self.peak:
            self.peak, self.peak_place = self.total, self._locate()
            self.highest = max(self.highest, self.peak)

    def remove(self, block: Block) -> None:
        self.resize(block, 0)
        self._live.discard(block)

    def mark(self) -> int:
        self._highs.append(self.total)
        return len(self._highs) - 1

    def peak_since(self, mark: int) -> int:
        return max(self._highs[mark:])

    def held_of(self, first: int, last: int) -> int:
        """What is left of the blocks that were made between two readings of `blocks_made`."""
        return sum(block.size for block in list(self._live) if first < block.born <= last)

    def course(self) -> list[list[int]]:
        """The parts over this window, thinned out so that the highest moments stay."""
        changes, now = self.changes[:], dict.fromkeys(PARTS, 0)
        for block in list(self._live):
            now[block.part] += block.size
        moments = [list(now.values())]
        for block, change in reversed(changes):
            now[block.part] -= change
            moments.append(list(now.values()))
        moments.reverse()
        stride = -(-len(moments) // _MOMENTS)
        return [max(moments[at : at + stride], key=sum) for at in range(0, len(moments), stride)]

    def float32_share(self, part: Part) -> float:
        """Of the bytes that this part was given in this window."""
        made = [(b, size) for b, size in self.changes[:] if size > 0 and b.part == part]
        whole = sum(size for _, size in made)
        return sum(size for block, size in made if block.is_float32) / whole if whole else 0.0

    def begin_window(self) -> None:
        self.changes, self.peak, self.peak_place = [], self.total, None
