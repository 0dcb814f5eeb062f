"""torchvision, which takes as long to import as torch."""

from __future__ import annotations

from ..core.integration import Integration
from ..loaders import matrix

INTEGRATION = Integration("torchvision", tells={matrix.PRELOADED: ["torchvision"]})
