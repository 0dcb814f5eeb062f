"""Hugging Face's transformers, whose Trainer is shortened through its settings."""

from __future__ import annotations

import os
import re
from typing import Any

from ..core import events
from ..core.integration import Integration
from ..core.patching import Call, wrap
from ..core.process import process
from ..core.progress import progress
from ..devices.context import context
from ..shortening import library_loops


def _shorten(real: Call, trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
    settings = trainer.args
    period = max(1, process.plan.steps // settings.gradient_accumulation_steps)
    epochs = process.plan.epochs + bool(process.plan.side_run)
    settings.max_steps = library_loops.at_most(settings.max_steps, period * epochs)
    for name in ("logging_steps", "eval_steps", "save_steps"):
        if getattr(settings, name, None):
            setattr(settings, name, min(period, settings.max_steps))
    settings.eval_delay = 0
    progress.note_cut()
    return real(trainer, *args, **kwargs)


def _without_hub_kernels() -> None:
    """Told that there is a GPU, it would fetch CUDA kernels and call them."""
    os.environ["USE_HUB_KERNELS"] = "0"


def _plain_attention(real: Call, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    wanted = args[0] if args else kwargs.get("attn_implementation")
    if context.simulated and re.search("flash|flex|/", str(wanted)):
        plain = "sdpa" if getattr(model, "_supports_sdpa", False) else "eager"
        kwargs.pop("attn_implementation", None)
        args = (plain, *args[1:])
    return real(model, *args, **kwargs)


def _without_liger(real: Call, settings: Any, /, *args: Any, **kwargs: Any) -> None:
    if context.simulated:
        settings.use_liger_kernel = False
    real(settings, *args, **kwargs)


INTEGRATION = Integration(
    "transformers",
    "5.27",
    patches={
        "devices": [
            wrap(
                "transformers.modeling_utils",
                "PreTrainedModel._check_and_adjust_attn_implementation",
                _plain_attention,
            ),
            wrap("transformers.training_args", "TrainingArguments.__post_init__", _without_liger),
        ],
        "shortening": [
            wrap(
                "transformers.trainer",
                "Trainer.train",
                _shorten,
                "the end of the Trainer's training",
            )
        ],
    },
    tells={
        events.stand_in_started: [_without_hub_kernels],
        library_loops.LEFT_ALONE: ["transformers"],
        library_loops.EVALUATION_FUNCTIONS: ["evaluation_loop"],
    },
)
