"""Command-line libraries: their options, and the exceptions by which they reject arguments."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

from ..core.integration import Integration
from ..core.patching import Call, wrap
from ..lifecycle import crashes
from ..training import resume_options
from ..training.resume_options import Option

_ERRORS = (
    r"(click|typer|absl)\b.*\.UsageError",  # wandb, for one, has a UsageError too
    r".*\.(IllegalFlagValueError|UnrecognizedFlagError)",  # absl
    r".*\.FireExit",
    r".*\.DocoptExit",
    r".*\.(OverrideParseException|ConfigCompositionException)",  # Hydra
)


def _run_click_command(real: Call, command: Any, context: Any, /) -> Any:
    resume_options.note(
        Option(
            name=each.name,
            spelling=max(each.opts, key=len),
            value=context.params.get(each.name),
            takes_value=not each.is_flag,
            help=each.help or "",
            choices=getattr(getattr(each, "type", None), "choices", ()),
        )
        for each in command.params
        if each.param_type_name == "option" and each.name
    )
    return real(command, context)


def _settings_in(settings: Any, prefix: str = "") -> Iterator[Option]:
    if not prefix:
        settings = sys.modules["omegaconf"].OmegaConf.to_container(settings, resolve=False)
    for key, value in settings.items():
        if isinstance(value, dict):
            yield from _settings_in(value, f"{prefix}{key}.") if key != "hydra" else ()
        else:
            yield Option(str(key), f"{prefix}{key}", value)


def _run_hydra_job(real: Call, /, *args: Any, **kwargs: Any) -> Any:
    # The name of a checkpoint often has an equals sign.
    resume_options.note(_settings_in(kwargs.get("config")), quote="'")
    return real(*args, **kwargs)


INTEGRATION = Integration(
    "argument parsers",
    patches={
        "training": [
            wrap("click.core", "Command.invoke", _run_click_command),
            wrap("typer._click.core", "Command.invoke", _run_click_command),
            wrap("hydra.core.utils", "run_job", _run_hydra_job),
        ]
    },
    tells={crashes.ARGUMENT_ERRORS: _ERRORS},
)
