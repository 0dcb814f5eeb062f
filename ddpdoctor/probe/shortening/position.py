"""Where the job stands in its loops, and how many turns of them the real job makes."""

from __future__ import annotations

import math
from typing import NamedTuple

from ...evidence.training import Backward, Count
from ..core.process import process
from ..core.progress import progress
from . import counting, jumps, loops, watching
from .rewriter import SITES


class Turns(NamedTuple):
    """Of the innermost running loop, in all its passes."""

    so_far: int
    in_real_job: float
    # No exit is in doubt, nor a rank's share of the data.
    is_certain: bool


def describe(record: Backward) -> None:
    for loop in loops.active:
        if loop.first is not None:
            name = next(iter(loop.site.variables), "its loop")
            count = record.counts[loop.site.id] = Count(name, loop.first + loop.position, 1)
            count.is_over_loader = loop.loader_length is not None
    for site, known in counting.hand_kept.items():
        record.counts[site] = Count(SITES[site].text, known.value, known.stride, True)
    pairs = zip(loops.active, loops.active[1:])
    record.begins_epoch = any(outer.is_over_epochs and not inner.position for outer, inner in pairs)
    record.after_cut, record.after_jump = progress.training_skips > 0, progress.has_jumped


def turns(outer_loops: int) -> Turns | None:
    """Within so many outer loops. None unless in their first pass, and left as they are."""
    active = loops.active[outer_loops:]
    if not active or any(loop.position for loop in active[:-1]) or progress.has_jumped:
        return None
    inner = active[-1]
    total = math.prod(loop.real_turns for loop in active)
    # A counter that runs through all passes may end the job first.
    ends = [jumps.moves_to_end(end, inner) for end in watching.ends.values()]
    ends = [(inner.position + 1 + moves) * inner.period for moves in ends if moves]
    has_exit = any(loop.site.may_break for loop in active)
    is_share_known = inner.real_share != 1 or process.real_world_size == process.world_size
    return Turns(inner.position + 1, min([total, *ends]), is_share_known and not has_exit)
