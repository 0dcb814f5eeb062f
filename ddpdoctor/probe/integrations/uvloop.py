"""uvloop, which writes to sockets from native code. The job gets asyncio's own loop instead."""

from __future__ import annotations

from typing import Any

from ..core.integration import Integration
from ..core.patching import replace


def _standard_loop(real: Any) -> Any:
    import asyncio

    return asyncio.SelectorEventLoop


_NEEDED_FOR = "requests through uvloop, which were not held back"

INTEGRATION = Integration(
    "uvloop", "0.24", patches={"guard": [replace("uvloop", "Loop", _standard_loop, _NEEDED_FOR)]}
)
