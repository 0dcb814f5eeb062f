"""The variables that say which devices a process may see, and whether the real job has them."""

from __future__ import annotations

import os

from ...protocol.plan import DEVICE_LISTS
from ..core.process import process

_at_start = {variable: os.environ.get(variable) for variable in DEVICE_LISTS.values()}


def listed(kind: str) -> list[str] | None:
    text = os.environ.get(DEVICE_LISTS.get(kind, ""))
    if text is None:
        return None
    return [] if text.strip() in ("", "-1") else [name for name in text.split(",") if name.strip()]


def of_real_job(kind: str) -> list[str] | None:
    """A list that the job itself sets. One from the user's shell is about this machine."""
    variable = DEVICE_LISTS.get(kind, "")
    is_shells = os.environ.get(variable) == process.plan.shells_devices.get(variable)
    return None if is_shells or process.seat.is_crowded else listed(kind)


def on_real_node() -> int:
    """How many devices a node of the real job has; 0 if nothing says so."""
    by_slurm = os.environ.get("SLURM_GPUS_ON_NODE", "")
    own = of_real_job("cuda") or of_real_job("npu")
    return len(own) if own else int(by_slurm) if by_slurm.isdigit() else 0


def limit(kind: str) -> int | None:
    """The most devices that the stand-in may offer. Each rank that we start gets one, though."""
    names, variable = listed(kind), DEVICE_LISTS.get(kind, "")
    is_from_launch = process.seat.started > 1 and os.environ.get(variable) == _at_start[variable]
    if names is None or (names and is_from_launch and of_real_job(kind) is None):
        return None
    return len(names)
