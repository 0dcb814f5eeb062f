"""Install what a rehearsal needs."""

from __future__ import annotations

import builtins
from types import SimpleNamespace

from . import (
    averaging,
    checkpoints,
    clock,
    collectives,
    ddp,
    doubts,
    feed,
    ignite,
    jumps,
    loops,
    producers,
    rewrite,
    skipped_files,
    trainers,
    weights,
)


def install() -> None:
    helpers = SimpleNamespace(
        loop=loops.enter,
        modulo=jumps.modulo,
        threshold=jumps.threshold,
        count=jumps.count,
        branch=loops.branch,
    )
    setattr(builtins, rewrite.HELPERS, helpers)
    watching = (clock, feed, collectives, ddp, weights, averaging, checkpoints)
    for part in (rewrite, *watching, doubts, producers, skipped_files, trainers, ignite):
        part.install()
