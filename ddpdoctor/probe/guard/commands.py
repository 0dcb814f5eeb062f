"""Tell the guard which line starts a program, since it cannot see Python's frames."""

from __future__ import annotations

from typing import Any

from ...evidence.base import encode
from ...protocol import guard
from ..core import frames, patching
from ..core.patching import Call, wrap


def _starting(real: Call, /, *args: Any, **kwargs: Any) -> Any:
    place = frames.caller()
    guard.ask("place", encode(place).decode() if place else "null")
    return real(*args, **kwargs)


def install() -> None:
    patching.install(
        wrap("subprocess", "Popen.__init__", _starting), wrap("os", "system", _starting)
    )
