"""Weights & Biases, which is turned off."""

from __future__ import annotations

import contextlib
import os
from typing import Any

from ..core.integration import Integration
from ..core.patching import Call, Patch, wrap
from ..guard import network

_start_disabled = network.turning_off("wandb", mode="disabled")


def _init(real: Call, /, *args: Any, **kwargs: Any) -> Any:
    run = _start_disabled(real, *args, **kwargs)
    # Jobs save checkpoints in the run's folder, and a run that is turned off does not make it.
    with contextlib.suppress(AttributeError, OSError, TypeError):
        os.makedirs(run.dir, exist_ok=True)
    return run


def _turn_off_again(module: Any) -> None:
    """The job's shell script may have exported another mode."""
    os.environ["WANDB_MODE"] = "disabled"


INTEGRATION = Integration(
    "wandb",
    "0.32",
    patches={
        "guard": [
            Patch("wandb", "wandb's mode", _turn_off_again),
            wrap("wandb", "init", _init),
            wrap("wandb", "login", lambda real, *args, **kwargs: True),
            # Sweeps and `wandb.Api` go through this native program, even when runs are turned off.
            wrap(
                "wandb.sdk.lib.service.service_connection",
                "connect_to_service",
                network.refusing("a connection to wandb's service"),
            ),
        ]
    },
)
