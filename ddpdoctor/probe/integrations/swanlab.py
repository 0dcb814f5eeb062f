"""SwanLab, which is turned off."""

from __future__ import annotations

from ..core.integration import Integration
from ..core.patching import wrap
from ..guard import network

INTEGRATION = Integration(
    "swanlab",
    patches={"guard": [wrap("swanlab", "init", network.turning_off("swanlab", mode="disabled"))]},
)
