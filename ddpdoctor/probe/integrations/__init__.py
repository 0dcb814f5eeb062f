"""All that the probe knows of libraries: one module or folder each, with an `INTEGRATION` in it.

None imports its library, which the job may not have and which may take seconds.
"""

from __future__ import annotations

import importlib
import os

from ..core.integration import Integration


def load() -> list[Integration]:
    """The folders, which are the frameworks, come first. Other libraries build on those."""
    entries = [name for name in os.listdir(__path__[0]) if name[0].isalpha()]
    folders = sorted(name for name in entries if "." not in name)
    modules = sorted(name.removesuffix(".py") for name in entries if name.endswith(".py"))
    return [importlib.import_module(f"{__name__}.{name}").INTEGRATION for name in folders + modules]
