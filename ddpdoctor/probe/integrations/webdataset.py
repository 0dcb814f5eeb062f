"""WebDataset, whose stream ends at its first error unless its stages are told otherwise."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ..core.integration import Integration
from ..introspect import object_graph, values
from ..scan.streams import STREAM_STARTING


def _go_on_after_errors(dataset: Any, report: Callable[[Exception], None]) -> None:
    def handle(error: Exception) -> bool:
        report(error)
        return True

    for held in object_graph.walk({"dataset": dataset}):
        settings = held.value if type(held.value) is dict else getattr(held.value, "__dict__", {})
        handler = settings.get("handler") if isinstance(settings, dict) else None
        if values.function_name(handler) == "reraise_exception":
            settings["handler"] = handle


INTEGRATION = Integration("webdataset", "1.0", tells={STREAM_STARTING: [_go_on_after_errors]})
