"""tqdm, whose progress bar stands between a loop and its range."""

from __future__ import annotations

from ..core.integration import Integration
from ..shortening import loops

INTEGRATION = Integration("tqdm", tells={loops.PROGRESS_BARS: ["tqdm"]})
