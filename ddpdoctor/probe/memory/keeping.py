"""Notice that a loop holds more on the device with every turn, and find the line that keeps it."""

from __future__ import annotations

import math
from collections import Counter, deque
from collections.abc import Callable
from typing import Any, NamedTuple

from ...evidence.base import Frame
from ...evidence.full_size import HORIZON, DeviceFilling, MemoryKept
from ..core import frames
from ..core.process import process
from ..core.registry import Event
from ..introspect import object_graph, usage, variables
from .forecast import ledger

# Whether a value holds a block that was made after this reading of `blocks_made`, or a graph.
HOLDS_NEW_BLOCK: Event[Callable[[Any, int], bool | None]] = Event()
# The bytes in use on this process's real device, if it has one.
REALLY_HELD: Event[Callable[[], int | None]] = Event()
_CONFIRMING_TURNS, _CONFIRMING_SECONDS = 300, 15.0
_FEWEST_TURNS, _FEWEST_TO_CONFIRM, _EPOCHS_TO_CONFIRM = 3, 12, 4
# Less than this in all is not worth more turns.
_NEGLIGIBLE = 64 << 20


class _Pass(NamedTuple):
    first_block: int
    last_block: int
    per_turn: int
    turns: int


# By loop, the first pass in which it grew.
_first_passes: dict[str, _Pass] = {}
_reported: set[str] = set()


def rise(held: list[int]) -> float:
    """The growth in each turn. The first turn is left out, as it sets things up."""
    if len(held) > 6:
        return usage.slope(held[1:], 1)
    gains = [after - before for before, after in zip(held, held[1:])]
    return min(gains[-3:]) if len(held) >= _FEWEST_TURNS and min(gains) > 0 else 0


def _suspected_rise(held: list[int], is_over_epochs: bool) -> float:
    """Each epoch is slow, so two must do for a suspicion."""
    return held[1] - held[0] if is_over_epochs and len(held) == 2 else rise(held)


def _in_all(per_turn: float, turns: float) -> float:
    return per_turn * (HORIZON if turns == math.inf else turns)


class _Filling:
    """On a real device, which tells how much it holds and not what."""

    def __init__(self, loop: str, place: Frame | None) -> None:
        self._loop, self._place = loop, place
        self.held: list[int] = []

    def sample(self) -> None:
        if (size := REALLY_HELD.ask()) is not None:
            self.held.append(size)

    def report(self, turns: float, is_over_epochs: bool) -> None:
        per_turn = _suspected_rise(self.held, is_over_epochs)
        total = _in_all(per_turn, turns)
        if total >= _NEGLIGIBLE and self._loop not in _reported:
            _reported.add(self._loop)
            process.emit(DeviceFilling(self._place, int(per_turn), int(total)))


class Keeping:
    """Of one pass through a loop."""

    def __init__(self, loop: str, place: Frame | None) -> None:
        self._loop, self._place = loop, place
        self._is_over_epochs = False
        self._held: list[int] = []
        self._filling = _Filling(loop, place)
        self._peaks: list[int] = []
        self._blocks_made: list[int] = []
        self._mark, self._began = ledger.mark(), process.now()
        self._made_before = ledger.blocks_made
        self._keeper: tuple[Frame | None, str, float] | None = None

    def sample(self, is_over_epochs: bool = False) -> None:
        self._is_over_epochs = is_over_epochs
        self._held.append(ledger.total)
        self._blocks_made.append(ledger.blocks_made)
        self._peaks.append(ledger.peak_since(self._mark))
        self._mark = ledger.mark()
        self._filling.sample()

    def _per_turn(self, turns: float) -> int:
        """0 if it is of no account. Joining what is kept into one tensor raises the peak twice."""
        kept = _suspected_rise(self._held, self._is_over_epochs)
        if self._is_over_epochs:
            is_inner = any(loop != self._loop for loop in _reported)
            if is_inner or kept <= 0 or not process.plan.gpu_memory:
                return 0
        if not kept or _in_all(kept, turns) < _NEGLIGIBLE:
            return 0
        if not self._is_kept(kept):
            return 0
        return int(max(kept, min(rise(self._peaks[1:]), 2 * kept)))

    def _is_kept(self, per_turn: float) -> bool:
        """The latest results grow too where the batches are sorted by length, but unevenly."""
        held, made = self._held, self._blocks_made
        is_even = len({after - before for before, after in zip(held[-4:], held[-4:][1:])}) == 1
        return is_even or ledger.held_of(made[0], made[-2]) >= per_turn * (len(held) - 2) / 2

    def _turns_carried_over(self) -> int:
        """Those of an earlier pass, if what that kept is still there."""
        earlier = _first_passes.get(self._loop)
        if earlier is None or earlier.last_block > self._made_before:
            return 0
        left = ledger.held_of(earlier.first_block, earlier.last_block)
        return earlier.turns if left >= earlier.per_turn * earlier.turns / 2 else 0

    def _is_beyond_limit(self) -> bool:
        return self._peaks[-1] > (process.plan.gpu_memory or math.inf)

    def _is_confirmed(self) -> bool:
        seen = len(self._held)
        if self._is_over_epochs:
            return seen >= _EPOCHS_TO_CONFIRM
        is_long = seen >= _CONFIRMING_TURNS or process.now() - self._began > _CONFIRMING_SECONDS
        return seen >= _FEWEST_TO_CONFIRM and (is_long or self._is_beyond_limit())

    def wants_more(self, turns: float) -> bool:
        is_open = not process.plan.stops_early and len(self._held) < turns
        return is_open and bool(self._per_turn(turns)) and not self._is_confirmed()

    def report(self, turns: float, passes: float, trains: bool) -> None:
        """`turns` are those of one pass in the real job, which makes `passes` of them."""
        if self._filling.held:
            self._filling.report(turns * passes, self._is_over_epochs)
            return
        kept, seen = int(rise(self._held)), len(self._held)
        is_confirmed = self._is_confirmed() or seen >= max(turns, _FEWEST_TO_CONFIRM)
        if before := self._turns_carried_over():
            turns, seen = turns * passes, seen + before
        elif kept:
            _first_passes[self._loop] = _Pass(self._made_before, ledger.blocks_made, kept, seen)
        per_turn = self._per_turn(turns) if turns > seen or self._is_beyond_limit() else 0
        if not (per_turn or self._keeper):  # else it takes back what it has reported
            return
        place, holder, room = self._keeper = self._keeper or _keeper(self._place, self._made_before)
        most = min(turns, room)
        _reported.add(self._loop)
        process.emit(
            MemoryKept(
                self._loop,
                place,
                holder,
                per_turn,
                self._peaks[-1],
                seen,
                None if most == math.inf else int(most),
                trains,
                is_confirmed,
                bool(holder) and variables.is_trimmed(holder.rpartition(".")[2]),
                self._is_over_epochs,
            )
        )


def _keeper(loop: Frame | None, made_before: int) -> tuple[Frame | None, str, float]:
    """The line that fills a variable with new tensors, that variable, and how many it can hold."""
    roots: dict[str, Any] = {}
    for frame in reversed(frames.running_user_frames()):
        roots.update({k: v for k, v in frame.f_locals.items() if not k.startswith("__")})
    tensors: Counter[str] = Counter()
    holders: dict[str, object_graph.Held] = {}
    for held in object_graph.walk(roots):
        if HOLDS_NEW_BLOCK.ask(held.value, made_before):
            named = next(link for link in held.lineage() if link.attribute or not link.parent)
            tensors[named.path] += 1
            holders[named.path] = named
    for path, _ in tensors.most_common():
        holder = holders[path]
        if (place := variables.filled_at(holder.attribute or path, loop)) is not None:
            room = holder.value.maxlen if isinstance(holder.value, deque) else None
            return place, path, room or math.inf
    return loop, "", math.inf
