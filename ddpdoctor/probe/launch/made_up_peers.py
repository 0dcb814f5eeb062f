"""A rank whose process group answers for all the others. What rank 0 sends is still real.

Rank 0 leaves a note of each collective and never waits. Any other rank that runs here waits for
that note, so that it finds the files and values that rank 0 has prepared.
"""

from __future__ import annotations

import os
import time
from collections import Counter

from ...evidence.base import Attribution
from ...evidence.job import AnswerMadeUp, PeersMadeUp
from ..core import attribution, events, frames
from ..core.process import process

_POLL_SECONDS = 0.01
# A script that starts its own ranks may be that of a node without rank 0.
_LEADER_SECONDS = 20.0
_HAS_JOINED, _HAS_FINISHED = "leader-joined", "leader-finished"
_calls: Counter[str] = Counter()
_told: list[str] = []


class CannotMakeUpPeers(Exception):
    pass


def _note(name: str) -> str:
    return process.folder.note(f"peers-{process.stage}-{name}")


def _leave(name: str, content: bytes = b"") -> None:
    with open(_note(f"{name}.part"), "wb") as file:
        file.write(content)
    os.replace(_note(f"{name}.part"), _note(name))


def joined(rank: int, size: int) -> None:
    process.join_group(rank, size)
    process.emit(PeersMadeUp(size))
    if rank == 0:
        _leave(_HAS_JOINED)
        events.finishing.add(lambda reason: _leave(_HAS_FINISHED))
        return
    since = process.now()
    while not os.path.exists(_note(_HAS_JOINED)):
        if process.seat.started == 1 and process.now() - since > _LEADER_SECONDS:
            return
        time.sleep(_POLL_SECONDS)


def exchange(call: str, content: bytes = b"") -> bytes | None:
    """Rank 0's content for this turn of a call that it takes part in; None if it will not come."""
    call += "-thread" * process.is_in_background()
    _calls[call] += 1
    name = f"{call}-{_calls[call]}"
    if process.rank == 0:
        _leave(name, content)
        return content
    while os.path.exists(_note(_HAS_JOINED)):
        is_over = os.path.exists(_note(_HAS_FINISHED))
        if os.path.exists(_note(name)):
            with open(_note(name), "rb") as file:
                return file.read()
        if is_over:
            break
        time.sleep(_POLL_SECONDS)
    return None


def note_made_up_answer(kind: str) -> None:
    if not _told:
        _told.append(kind)
        process.emit(AnswerMadeUp(kind, frames.caller()))


def _explain(error: BaseException) -> Attribution | None:
    is_ours = isinstance(error, CannotMakeUpPeers)
    return Attribution("world-size", "seen", str(error)) if is_ours else None


def install() -> None:
    attribution.EXPLAINERS.add(_explain)
