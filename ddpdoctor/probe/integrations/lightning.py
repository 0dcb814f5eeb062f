"""Lightning and Fabric. They rebuild the user's loaders, and a Trainer has settings for length."""

from __future__ import annotations

import os
from typing import Any
from weakref import WeakKeyDictionary

from ..core.integration import Integration
from ..core.patching import Call, wrap
from ..core.process import process
from ..core.progress import progress
from ..loaders import tracked_loader
from ..loaders.tracked_loader import Rebuilder
from ..shortening import library_loops, saving
from ..training import resume_options

_PACKAGES = ("lightning", "pytorch_lightning", "lightning_fabric")
_WITH_TRAINERS = ("lightning.pytorch", "pytorch_lightning")
_EVALUATION_BATCHES = 4


# Each Trainer's `max_epochs`, before it was shortened.
_epochs: WeakKeyDictionary[Any, int | None] = WeakKeyDictionary()


def _save(real: Call, callback: Any, trainer: Any, path: str, /, *args: Any) -> Any:
    epochs, period = _epochs.get(trainer) or 0, callback.every_n_epochs
    is_only_one = callback.CHECKPOINT_NAME_LAST in os.path.basename(path)
    kept = 1 if is_only_one else callback.save_top_k if callback.save_top_k > 0 else None
    with saving.by_trainer(epochs // period if period and epochs > 0 else None, kept):
        return real(callback, trainer, path, *args)


def _shorten(real: Call, trainer: Any, /, *args: Any, **settings: Any) -> None:
    _epochs[trainer] = settings.get("max_epochs")
    if not settings.get("fast_dev_run") and not settings.get("overfit_batches"):
        accumulated = settings.get("accumulate_grad_batches") or 1
        batches = max(2, process.plan.steps // accumulated) * accumulated
        settings["limit_train_batches"] = library_loops.at_most(
            settings.get("limit_train_batches"), batches
        )
        for loop in ("val", "test", "predict"):
            name = f"limit_{loop}_batches"
            settings[name] = library_loops.at_most(settings.get(name), _EVALUATION_BATCHES)
        epochs = process.plan.trainers_epochs
        settings["max_epochs"] = library_loops.at_most(settings.get("max_epochs"), epochs)
        settings.update(min_epochs=None, min_steps=None, check_val_every_n_epoch=1)
        settings["val_check_interval"] = None
        progress.note_cut()
    real(trainer, *args, **settings)


def _fit(real: Call, /, *args: Any, **kwargs: Any) -> Any:
    return resume_options.call_trainer("trainer.fit", "ckpt_path", real, args, kwargs)


INTEGRATION = Integration(
    "lightning",
    "2.6",
    patches={
        "training": [
            wrap(f"{package}.trainer.trainer", "Trainer.fit", _fit) for package in _WITH_TRAINERS
        ],
        "shortening": [
            patch
            for package in _WITH_TRAINERS
            for patch in (
                wrap(
                    f"{package}.trainer.trainer",
                    "Trainer.__init__",
                    _shorten,
                    "the end of Lightning's training",
                ),
                wrap(
                    f"{package}.callbacks.model_checkpoint",
                    "ModelCheckpoint._save_checkpoint",
                    _save,
                ),
            )
        ],
    },
    tells={
        tracked_loader.REBUILDERS: [Rebuilder(package) for package in _PACKAGES],
        tracked_loader.TRAINERS: [
            f"/{package.replace('.', '/')}/trainer/trainer.py" for package in _WITH_TRAINERS
        ],
        library_loops.LEFT_ALONE: [".*lightning.*"],
    },
)
