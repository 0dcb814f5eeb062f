"""Record each collective as a rank enters it. The runner matches the ranks' records."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ...evidence.base import Frame
from ...evidence.rehearsal import AveragesWeights, Collective
from ..core import events, frames
from ..core.patching import Call
from ..core.process import process
from ..core.progress import progress
from ..core.registry import Registry
from ..introspect import source
from .counters import counters

# Attributes that mark a parameter of which each rank holds a different part.
SHARDED_MARKS: Registry[str] = Registry()
# By thread: one may save a checkpoint, with collectives of its own, while another trains.
_inside = threading.local()


def is_muted() -> bool:
    return bool(getattr(_inside, "depth", 0))


@contextlib.contextmanager
def muted() -> Iterator[None]:
    """One call of the user's is one record, whatever it is made of."""
    _inside.depth = getattr(_inside, "depth", 0) + 1
    try:
        yield
    finally:
        _inside.depth -= 1


def _conditions() -> list[Frame]:
    return [
        replace(frame, line=line)
        for frame in frames.stack()
        if frame.user
        for line in source.conditions_of(frame.file, frame.line)
    ]


def _layer() -> str:
    """Layers of one class make their collectives at the same line."""
    methods = [f for f in frames.running_user_frames() if f.f_code.co_name == "forward"]
    owners = [id(frame.f_locals.get("self")) for frame in methods]
    for model in counters.models if owners else ():
        names = {id(layer): name for name, layer in getattr(model, "named_modules", tuple)()}
        if name := next(filter(None, map(names.get, owners)), ""):
            return str(name).removeprefix("module.")
    return ""


def emit(call: Collective) -> None:
    error = sys.exc_info()[1]
    call.handling = frames.describe(error).headline if isinstance(error, Exception) else ""
    call.device_set = process.seat.device_set
    call.conditions, call.layer = _conditions(), _layer()
    call.may_follow_the_end = process.is_in_background() or progress.has_finished()
    if not process.is_in_background():
        events.collective.emit(call)
        if len(call.members) == process.world_size and not call.is_transfer:
            counters.note_collective()
    if not process.plan.makes_up_peers:  # such ranks go their own ways
        process.emit(call)


def noting_averaging(real: Call, /, *args: Any, **kwargs: Any) -> None:
    """A wrapper for the constructor of a helper for local SGD."""
    real(*args, **kwargs)
    if getattr(args[0], "enabled", True):
        process.emit(AveragesWeights())
