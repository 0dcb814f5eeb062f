"""Let the job import a module that it has written, which the import system looks for in C."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any

from ..core import patching
from ..core.patching import wrap
from ..core.process import process
from . import files
from .layer import mode_of


class _LayerFinder:
    """It is the last finder to be asked, so a module that really exists is never replaced."""

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: Any = None
    ) -> ModuleSpec | None:
        if files.layer().is_empty():
            return None
        copies = []
        for folder in sys.path if path is None else path:
            with contextlib.suppress(OSError, TypeError):
                copies.append(process.folder.layer + files.resolved(folder or "."))
        spec = PathFinder.find_spec(name, list(filter(mode_of, copies)))
        # Any output folder would pass for a namespace package, even one named after a library.
        return spec if spec is not None and spec.origin else None


def _get_data(real: Callable[[Any, str], bytes], loader: Any, path: str) -> bytes:
    try:
        return real(loader, path)
    except FileNotFoundError:
        if not str(path).endswith(".py"):
            raise
    return real(loader, files.readable(path))


def install() -> None:
    sys.meta_path.append(_LayerFinder())
    patching.install(wrap("importlib.machinery", "SourceFileLoader.get_data", _get_data))
