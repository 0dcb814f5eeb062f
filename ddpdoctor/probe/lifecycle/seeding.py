"""For `fix`: run the patched copies in the scratch layer, seeded alike each time."""

from __future__ import annotations

import os
import random
from collections.abc import Callable
from typing import Any

from ..core import patching
from ..core.patching import wrap
from ..core.process import process


def _get_code(real: Callable[..., Any], loader: Any, name: str) -> Any:
    """An import would otherwise read the real file, or its cached bytecode."""
    if os.path.realpath(loader.path) not in process.plan.patched:
        return real(loader, name)
    with open(loader.path, "rb") as file:
        return compile(file.read(), loader.path, "exec", dont_inherit=True)


def install() -> None:
    patching.install(
        wrap("importlib.machinery", "SourceFileLoader.get_code", _get_code, "the patched files"),
        wrap("io", "open_code", lambda real, path: open(path, "rb")),  # noqa: SIM115
    )
    random.seed(process.rank)
