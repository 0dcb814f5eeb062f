"""trackio, which logs to the scratch folder that the runner names, and to no Space or server."""

from __future__ import annotations

import inspect
import os
from typing import Any

from ..core.integration import Integration
from ..core.patching import Call, wrap
from ..guard import network

# Each is an argument of `init`, and a variable.
_DESTINATIONS = ("space_id", "server_url", "dataset_id", "bucket_id", "webhook_url")


def _init(real: Call, /, *args: Any, **kwargs: Any) -> Any:
    network.record_tracker("trackio", "logs to scratch")
    call = inspect.signature(real).bind(*args, **kwargs)
    for name in _DESTINATIONS:
        call.arguments.pop(name, None)
        os.environ.pop(f"TRACKIO_{name.upper()}", None)
    if call.arguments.get("resume") == "must":  # the run to resume is not in scratch
        call.arguments["resume"] = "allow"
    return real(*call.args, **call.kwargs)


def _publish(real: Call, /, *args: Any, **kwargs: Any) -> str:
    """Answers with the name of the Space that it would have made."""
    network.record_tracker("trackio", "not published")
    given = inspect.signature(real).bind(*args, **kwargs).arguments
    return str(given.get("new_space_id") or given.get("space_id") or given.get("project"))


INTEGRATION = Integration(
    "trackio",
    "0.47",
    patches={
        "guard": [
            wrap("trackio", "init", _init),
            # It would ask the hub who is logged in.
            wrap("trackio.run", "Run._get_username", lambda real, run: None),
            wrap("trackio.deploy", "sync", _publish),
            wrap("trackio.deploy", "freeze", _publish),
        ]
    },
)
