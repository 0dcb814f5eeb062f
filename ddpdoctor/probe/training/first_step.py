"""For the commands that do not train: stop the script when it is about to."""

from __future__ import annotations

import itertools
from typing import Any

from ..core.patching import Call
from ..core.process import process
from ..core.progress import progress
from ..lifecycle import stopping
from ..loaders import capture

# A warm-up may take a few steps before the first loader is built.
_STEPS_WITHOUT_LOADER = 5
_steps = itertools.count(1)


def on_step() -> None:
    process.refuse_in_reimport("trains")
    if process.is_examining() or progress.is_past_finish:
        return
    if capture.has_loaders() or next(_steps) > _STEPS_WITHOUT_LOADER:
        stopping.stop_at_step()


def backward(real: Call, /, *args: Any, **kwargs: Any) -> Any:
    on_step()
    return real(*args, **kwargs)


def on_parameter() -> None:
    """Under `--stop-at built`: the script has begun to build its model."""
    if capture.has_loaders() and not process.is_examining():
        stopping.stop("built")
