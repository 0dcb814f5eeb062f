"""Install what is the same for every framework and every kind of device."""

from __future__ import annotations

import os

from ..core import attribution, events
from ..core.process import process
from . import handoffs, kernels, limits
from .context import context


def install() -> None:
    if process.plan.accelerator == "none":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    os.register_at_fork(after_in_child=context.after_fork)
    attribution.EXPLAINERS.add(limits.explain)
    events.worker_starting.add(context.note_worker_start)
    handoffs.install()
    kernels.install()
