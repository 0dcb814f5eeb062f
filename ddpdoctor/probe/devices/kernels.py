"""Hide libraries of device kernels under the stand-in, so that the job takes its plain path."""

from __future__ import annotations

import sys
from importlib.machinery import PathFinder
from typing import Any

from ...evidence.base import Cause
from ..core import attribution, events, frames, patching
from ..core.patching import Call, wrap
from ..core.process import process
from ..core.registry import Registry
from ..memory.forecast import forecast
from .context import context

# The names under which they are imported.
OPTIONAL: Registry[str] = Registry()
# Those that were hidden, and whether it was the user's own code that asked for one.
_hidden: dict[str, bool] = {}


def _hides(name: str) -> bool:
    if name not in OPTIONAL or not context.simulated or name in sys.modules:
        return False
    spec = PathFinder.find_spec(name)
    where = spec and (spec.origin or next(iter(spec.submodule_search_locations or ()), ""))
    if not where or frames.is_user_file(where):
        return False
    asker = next((f for f in reversed(frames.stack()) if "importlib" not in f.file), None)
    _hidden[name] = _hidden.get(name, False) or bool(asker and asker.user)
    if _hidden[name]:
        forecast.savers.add(name)
    return True


class _Finder:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        if _hides(name):
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)


def _find_spec(real: Call, name: str, package: str | None = None) -> Any:
    return None if _hides(name) else real(name, package)


def _go_first() -> None:
    """Before any finder that would import them, as our own for patches does."""
    sys.meta_path[:] = [_Finder(), *(f for f in sys.meta_path if not isinstance(f, _Finder))]


def _suspect(error: BaseException) -> Cause | None:
    if not _hidden or getattr(error, "simulated", False):
        return None
    text = frames.describe(error).message.lower().replace("-", "_")
    is_named = any(name.partition("_")[0] in text for name in _hidden)
    is_suspect = is_named or isinstance(error, ImportError) or any(_hidden.values())
    return "hidden-kernels" if is_suspect else None


def install() -> None:
    if not process.plan.shows_kernels:
        events.stand_in_started.add(_go_first)
        patching.install(wrap("importlib.util", "find_spec", _find_spec))
        attribution.SUSPICIONS.add(_suspect)
