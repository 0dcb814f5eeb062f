"""Hugging Face's transformers, whose Trainer is shortened through its settings."""

from __future__ import annotations

import itertools
import math
import os
import re
from typing import Any
from weakref import WeakKeyDictionary

from ...evidence.job import NotExamined
from ..core import events
from ..core.integration import Integration
from ..core.patching import Call, replace, wrap
from ..core.process import process
from ..core.progress import progress
from ..devices.context import context
from ..introspect.values import length_of
from ..loaders import capture, tracked_loader
from ..memory.forecast import forecast
from ..shortening import library_loops, saving
from ..training import resume_options
from .torch.dispatch.doing import loading_weights
from .torch.learning import models

# A shape-only model never ends a sequence by itself.
_GENERATED_TOKENS = 8
# Each Trainer's `max_steps` and `save_steps`, before it was shortened.
_as_given: WeakKeyDictionary[Any, tuple[int, float]] = WeakKeyDictionary()


def _shorten(real: Call, trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
    settings = trainer.args
    _as_given.setdefault(trainer, (settings.max_steps, settings.save_steps))
    period = max(1, process.plan.steps // settings.gradient_accumulation_steps)
    epochs = process.plan.trainers_epochs
    settings.max_steps = library_loops.at_most(settings.max_steps, period * epochs)
    for name in ("logging_steps", "eval_steps", "save_steps"):
        if getattr(settings, name, None):
            setattr(settings, name, min(period, settings.max_steps))
    settings.eval_delay = 0
    progress.note_cut()
    return real(trainer, *args, **kwargs)


def _train(real: Call, /, *args: Any, **kwargs: Any) -> Any:
    keyword = "resume_from_checkpoint"
    return resume_options.call_trainer("trainer.train", keyword, real, args, kwargs)


def _train_in_scan(real: Call, trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The Trainer builds its loaders for evaluation only when it first evaluates."""

    def build() -> None:
        held = trainer.eval_dataset
        for name in held if isinstance(held, dict) else [None] * (held is not None):
            trainer.get_eval_dataloader(name)

    capture.LATER_LOADERS.add(build)
    try:
        return real(trainer, *args, **kwargs)
    finally:
        capture.LATER_LOADERS.remove(build)


def _note_built(real: Call, model: Any, /) -> None:
    """`from_pretrained` names the model before it builds it, and loads by no call of torch's."""
    real(model)
    if model.name_or_path:
        models.note_given_weights(model)


def _real_saves(trainer: Any) -> int | None:
    settings, saves = trainer.args, None
    steps, period = _as_given.get(trainer, (0, 0))
    samples = length_of(trainer.train_dataset) or 0
    batch = settings.per_device_train_batch_size * settings.gradient_accumulation_steps
    per_epoch = math.ceil(samples / batch / process.real_world_size)
    steps = steps if steps > 0 else math.ceil(per_epoch * settings.num_train_epochs)
    if settings.save_strategy != "steps":
        period = per_epoch
    if steps and period:
        saves = math.ceil(steps / period if period >= 1 else 1 / period)
    return saves


def _save_checkpoint(real: Call, trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
    with saving.by_trainer(_real_saves(trainer), trainer.args.save_total_limit):
        return real(trainer, *args, **kwargs)


def _stop_generating(real: Call, /, *args: Any, **kwargs: Any) -> Any:
    criteria, calls = real(*args, **kwargs), itertools.count(1)

    def has_enough(tokens: Any, *rest: Any, **options: Any) -> Any:
        is_enough = next(calls) >= _GENERATED_TOKENS and progress.has_made_up_values
        if is_enough and process.claim("generation-cut"):
            what = f"generating more than {_GENERATED_TOKENS} tokens, and the memory for that"
            process.emit(NotExamined(what, "a shape-only model would never stop"))
        return tokens.new_full(tokens.shape[:1], is_enough).bool()

    if process.plan.shape_only:
        criteria.append(has_enough)
    return criteria


def _without_hub_kernels() -> None:
    """Told that there is a GPU, it would fetch CUDA kernels and call them."""
    os.environ["USE_HUB_KERNELS"] = "0"


def _plain_attention(real: Call, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    wanted = args[0] if args else kwargs.get("attn_implementation")
    if context.simulated and re.search("flash|flex|/", str(wanted)):
        plain = "sdpa" if getattr(model, "_supports_sdpa", False) else "eager"
        forecast.savers.update(["flash attention"] * (plain == "eager"))
        kwargs.pop("attn_implementation", None)
        args = (plain, *args[1:])
    return real(model, *args, **kwargs)


def _without_liger(real: Call, settings: Any, /, *args: Any, **kwargs: Any) -> None:
    if context.simulated:
        forecast.savers.update(["Liger's kernels"] * bool(getattr(settings, "use_liger_kernel", 0)))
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
            replace(
                "transformers.modeling_utils", "PreTrainedModel.from_pretrained", loading_weights
            ),
            wrap(
                "transformers.generation.utils",
                "GenerationMixin._get_stopping_criteria",
                _stop_generating,
            ),
        ],
        "scan": [wrap("transformers.trainer", "Trainer.train", _train_in_scan)],
        "training": [
            wrap("transformers.trainer", "Trainer.train", _train),
            wrap("transformers.modeling_utils", "PreTrainedModel.post_init", _note_built),
        ],
        "shortening": [
            wrap(
                "transformers.trainer",
                "Trainer.train",
                _shorten,
                "the end of the Trainer's training",
            ),
            wrap("transformers.trainer", "Trainer._save_checkpoint", _save_checkpoint),
        ],
    },
    tells={
        events.stand_in_started: [_without_hub_kernels],
        tracked_loader.TRAINERS: ["/transformers/trainer.py"],
        library_loops.LEFT_ALONE: ["transformers"],
        library_loops.EVALUATION_FUNCTIONS: ["evaluation_loop"],
    },
)
