"""MLflow, which is kept to the scratch folder that the runner names in its environment."""

from __future__ import annotations

from typing import Any

from ...evidence.job import Refusal
from ..core import frames
from ..core.integration import Integration
from ..core.patching import Call, wrap
from ..core.process import process


def _keep_local(real: Call, uri: Any) -> None:
    process.emit(Refusal("tracker", "mlflow (logs to scratch)", frames.caller(), "mlflow"))


INTEGRATION = Integration(
    "mlflow", patches={"guard": [wrap("mlflow", "set_tracking_uri", _keep_local)]}
)
