"""MLflow, which is kept to a store in the scratch folder, whatever the job names."""

from __future__ import annotations

import os
from typing import Any

from ...evidence.base import Attribution
from ..core import attribution, frames
from ..core.integration import Integration
from ..core.patching import Call, wrap
from ..core.process import process
from ..guard import network

_TRACKING = "mlflow.tracking._tracking_service.utils"
_REGISTRY = "mlflow.tracking._model_registry.utils"
_NEEDED_FOR = "MLflow, which was not kept to scratch"


def _scratch_store(real: Call, *args: Any, **kwargs: Any) -> str:
    return f"file:{process.folder.tmp}/mlruns"


def _open_store(real: Call, *args: Any, **kwargs: Any) -> Any:
    if process.claim("mlflow-store"):
        network.record_tracker("mlflow", "logs to scratch")
    # Traces may have a store of their own.
    os.environ.pop("MLFLOW_TRACE_STORE_URI", None)
    return real(*args, **kwargs)


def _explain(error: BaseException) -> Attribution | None:
    """The scratch store starts empty, without the experiments, runs and models of the real one."""
    is_missing = vars(error).get("error_code") == "RESOURCE_DOES_NOT_EXIST"
    if is_missing and any("/mlflow/store/" in frame.file for frame in frames.frames_of(error)):
        headline = frames.describe(error).short_headline
        return Attribution("guard", "seen", f"the guard gave MLflow an empty store ({headline})")
    return None


INTEGRATION = Integration(
    "mlflow",
    "3.19",
    patches={
        "guard": [
            wrap(_TRACKING, "get_tracking_uri", _scratch_store, _NEEDED_FOR),
            wrap(_TRACKING, "_resolve_tracking_uri", _scratch_store, _NEEDED_FOR),
            wrap(_TRACKING, "_get_store", _open_store),
            wrap(_REGISTRY, "_resolve_registry_uri", _scratch_store, _NEEDED_FOR),
        ]
    },
    tells={attribution.EXPLAINERS: [_explain]},
)
