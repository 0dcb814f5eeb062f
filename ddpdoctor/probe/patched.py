"""For `fix`: run the patched copies in the scratch layer, seeded alike each time."""

from __future__ import annotations

import io
import os
import random
from collections.abc import Callable
from importlib.machinery import SourceFileLoader
from typing import Any

from . import state
from .hooks import when_imported, wrap


def _get_code(real: Callable[..., Any], loader: Any, name: str) -> Any:
    """Imports read neither through the layer nor past their cached bytecode."""
    if os.path.realpath(loader.path) not in state.plan.patched:
        return real(loader, name)
    with open(loader.path, "rb") as file:
        return compile(file.read(), loader.path, "exec", dont_inherit=True)


def install() -> None:
    wrap(SourceFileLoader, "get_code", _get_code)
    wrap(io, "open_code", lambda real, path: open(path, "rb"))  # noqa: SIM115
    random.seed(state.rank)
    when_imported("numpy.random", lambda module: module.seed(state.rank))
    when_imported("torch", lambda torch: torch.default_generator.manual_seed(state.rank))
