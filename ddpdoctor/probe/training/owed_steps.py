"""Steps that are to follow a save or a validation, whichever rank has made it."""

from __future__ import annotations

import os

from ..core.process import process
from .counters import counters


def _name(step: int) -> str:
    return f"step-owed-{process.stage}-{step}"


def ask_for(count: int) -> None:
    for step in range(counters.steps, counters.steps + count):
        process.claim(_name(step))


def is_one_due() -> bool:
    return os.path.exists(process.folder.note(_name(counters.steps)))
