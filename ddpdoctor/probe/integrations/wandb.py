"""Weights & Biases, which is turned off."""

from __future__ import annotations

import contextlib
import os
from typing import Any

from ..core.integration import Integration
from ..core.patching import Call, wrap
from ..guard import network

_start_disabled = network.turning_off("wandb", mode="disabled")


def _init(real: Call, /, *args: Any, **kwargs: Any) -> Any:
    run = _start_disabled(real, *args, **kwargs)
    # Jobs save checkpoints in the run's folder, and a run that is turned off does not make it.
    with contextlib.suppress(AttributeError, OSError, TypeError):
        os.makedirs(run.dir, exist_ok=True)
    return run


INTEGRATION = Integration(
    "wandb",
    patches={
        "guard": [
            wrap("wandb", "init", _init),
            wrap("wandb", "login", lambda real, *args, **kwargs: True),
        ]
    },
)
