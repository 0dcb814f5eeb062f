"""Lightning and Fabric. They rebuild the user's loaders, and a Trainer has settings for length."""

from __future__ import annotations

from typing import Any

from ..core.integration import Integration
from ..core.patching import Call, wrap
from ..core.process import process
from ..core.progress import progress
from ..loaders import tracked_loader
from ..loaders.tracked_loader import Rebuilder
from ..shortening import library_loops

_PACKAGES = ("lightning", "pytorch_lightning", "lightning_fabric")
_TRAINERS = ("lightning.pytorch.trainer.trainer", "pytorch_lightning.trainer.trainer")
_EVALUATION_BATCHES = 4


def _shorten(real: Call, trainer: Any, /, *args: Any, **settings: Any) -> None:
    if not settings.get("fast_dev_run") and not settings.get("overfit_batches"):
        accumulated = settings.get("accumulate_grad_batches") or 1
        batches = max(2, process.plan.steps // accumulated) * accumulated
        settings["limit_train_batches"] = library_loops.at_most(
            settings.get("limit_train_batches"), batches
        )
        for loop in ("val", "test", "predict"):
            name = f"limit_{loop}_batches"
            settings[name] = library_loops.at_most(settings.get(name), _EVALUATION_BATCHES)
        # A run that resumes has those epochs behind it.
        epochs = process.plan.epochs + bool(process.plan.side_run)
        settings["max_epochs"] = library_loops.at_most(settings.get("max_epochs"), epochs)
        settings.update(min_epochs=None, min_steps=None, check_val_every_n_epoch=1)
        settings["val_check_interval"] = None
        progress.note_cut()
    real(trainer, *args, **settings)


INTEGRATION = Integration(
    "lightning",
    "2.6",
    patches={
        "shortening": [
            wrap(module, "Trainer.__init__", _shorten, "the end of Lightning's training")
            for module in _TRAINERS
        ]
    },
    tells={
        tracked_loader.REBUILDERS: [Rebuilder(package) for package in _PACKAGES],
        library_loops.LEFT_ALONE: [".*lightning.*"],
    },
)
