"""torchdata's StatefulDataLoader, which calls neither of its base class's methods that we patch."""

from __future__ import annotations

from ..core.integration import Integration
from ..loaders import capture

INTEGRATION = Integration(
    "torchdata",
    "0.11",
    patches={"loaders": capture.patches("torchdata.stateful_dataloader", "StatefulDataLoader")},
)
