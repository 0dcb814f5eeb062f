"""The exceptions by which command-line libraries reject a script's arguments."""

from __future__ import annotations

from ..core.integration import Integration
from ..lifecycle import crashes

_ERRORS = (
    r"(click|typer|absl)\b.*\.UsageError",  # wandb, for one, has a UsageError too
    r".*\.(IllegalFlagValueError|UnrecognizedFlagError)",  # absl
    r".*\.FireExit",
    r".*\.DocoptExit",
    r".*\.(OverrideParseException|ConfigCompositionException)",  # Hydra
)


INTEGRATION = Integration("argument parsers", tells={crashes.ARGUMENT_ERRORS: _ERRORS})
