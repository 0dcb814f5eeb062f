"""The libraries that a new worker would import again: those at the top of the user's modules.

One that a function imports, or the main guard, is not among them. It may register a decoder that a
spawned worker then lacks, and importing it for that worker would hide the fault.
"""

from __future__ import annotations

import sys
from typing import Any

from ..core import frames
from ..introspect import source

# In the order in which their imports began.
_names: dict[str, None] = {}


class _Witness:
    """A finder that finds nothing."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        file, line, function = frames.user_line(sys._getframe())
        if function == "<module>" and not source.is_only_for_main(file, line):
            _names[name] = None
        else:
            _names.pop(name, None)  # it had only been looked for


def libraries() -> list[str]:
    files = {n: getattr(sys.modules.get(n), "__dict__", {}).get("__file__") for n in list(_names)}
    return [name for name, file in files.items() if file and not frames.is_user_file(file)]


def install() -> None:
    sys.meta_path.insert(0, _Witness())
