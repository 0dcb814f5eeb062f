"""torchvision, which takes as long to import as torch."""

from __future__ import annotations

from ..core.integration import Integration
from ..loaders import fork_server

INTEGRATION = Integration("torchvision", tells={fork_server.PRELOADED: ["torchvision"]})
