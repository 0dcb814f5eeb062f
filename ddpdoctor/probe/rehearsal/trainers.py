"""Loops in libraries: shorten Lightning's and transformers' by their settings, and find others."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

from .. import state
from ..hooks import when_imported, wrap

Call = Callable[..., Any]
_EVALUATION_BATCHES = 4
_IN_PACKAGE = re.compile(r"-packages/(\w+)/(?:.*/)?(\w+)\.py$")
_LEFT_ALONE = re.compile(r"torch|paddle|transformers|accelerate|deepspeed|ddpdoctor|.*lightning.*")
_LOOP_MODULES = ("train", "trainer", "learner", "loops", "validator", "evaluator")
_TRAINER_CLASS = re.compile(rb"^class \w*Trainer\w*\b", re.M)


def holds_training_loop(path: str) -> bool:
    """Whether a library's module is to be shortened as the user's own are."""
    found = _IN_PACKAGE.search(path)
    if found is None or _LEFT_ALONE.fullmatch(found[1]):
        return False
    try:
        with open(path, "rb") as file:
            text = file.read()
    except OSError:
        return False
    return b"torch" in text and (found[2] in _LOOP_MODULES or bool(_TRAINER_CLASS.search(text)))


def _at_most(given: Any, most: int) -> Any:
    """A fraction or -1 stands for many; 0 turns the loop off, and stays."""
    if given == 0:
        return given
    return min(given, most) if type(given) is int and given > 0 else most


def _lightning(real: Call, trainer: Any, /, *args: Any, **settings: Any) -> None:
    if not settings.get("fast_dev_run") and not settings.get("overfit_batches"):
        accumulated = settings.get("accumulate_grad_batches") or 1
        batches = max(2, state.plan.steps // accumulated) * accumulated
        settings["limit_train_batches"] = _at_most(settings.get("limit_train_batches"), batches)
        for loop in ("val", "test", "predict"):
            name = f"limit_{loop}_batches"
            settings[name] = _at_most(settings.get(name), _EVALUATION_BATCHES)
        # A run that resumes has those epochs behind it.
        epochs = state.plan.epochs + bool(state.plan.side_run)
        settings["max_epochs"] = _at_most(settings.get("max_epochs"), epochs)
        settings.update(min_epochs=None, min_steps=None, check_val_every_n_epoch=1)
        settings["val_check_interval"] = None
        state.cut_short = True
    real(trainer, *args, **settings)


def _transformers(real: Call, trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
    settings = trainer.args
    period = max(1, state.plan.steps // settings.gradient_accumulation_steps)
    epochs = state.plan.epochs + bool(state.plan.side_run)
    settings.max_steps = _at_most(settings.max_steps, period * epochs)
    for name in ("logging_steps", "eval_steps", "save_steps"):
        if getattr(settings, name, None):
            setattr(settings, name, min(period, settings.max_steps))
    settings.eval_delay, state.cut_short = 0, True
    return real(trainer, *args, **kwargs)


def install() -> None:
    for package in ("lightning.pytorch", "pytorch_lightning"):
        module = f"{package}.trainer.trainer"
        when_imported(module, lambda found: wrap(found.Trainer, "__init__", _lightning))
    when_imported("transformers.trainer", lambda found: wrap(found.Trainer, "train", _transformers))
