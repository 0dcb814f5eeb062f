"""The libraries that a new worker would import again: those at the top of the user's modules.

One that a function imports, or the main guard, is not among them. It may register a decoder that a
spawned worker then lacks, and importing it for that worker would hide the fault.
"""

from __future__ import annotations

import sys
from threading import get_ident
from typing import Any

from ..core import frames
from ..introspect import source

# In the order in which their imports began.
_names: dict[str, None] = {}


class _Witness:
    """A finder that finds nothing."""

    def __init__(self) -> None:
        # The threads that are in here. Reading the script's source may import a module too.
        self._busy: set[int] = set()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        if get_ident() not in self._busy:
            self._busy.add(get_ident())
            try:
                self._note(name, sys._getframe(1))
            finally:
                self._busy.remove(get_ident())

    def _note(self, name: str, finding: Any) -> None:
        file, line, function = frames.user_line(finding)
        if function == "<module>" and not source.is_only_for_main(file, line):
            _names[name] = None
        else:
            _names.pop(name, None)  # it had only been looked for


def libraries() -> list[str]:
    files = {name: source.file_of(name) for name in list(_names)}
    return [name for name, file in files.items() if file and not frames.is_user_file(file)]


def install() -> None:
    sys.meta_path.insert(0, _Witness())
