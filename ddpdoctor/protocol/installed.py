"""Which files belong to installed packages, also where `pip install --target` put those."""

from __future__ import annotations

import contextlib
import glob
import os
import re

_USUAL_FOLDER = re.compile(r".*/(?:site|dist)-packages/")


def packages_on(search_path: str) -> dict[str, set[str]]:
    """Of each folder, the top-level names that an installer has recorded there."""
    found: dict[str, set[str]] = {}
    for folder in map(os.path.abspath, filter(None, search_path.split(os.pathsep))):
        is_usual = _USUAL_FOLDER.match(f"{folder}/")
        for path in () if is_usual else glob.glob(f"{glob.escape(folder)}/*.dist-info/RECORD"):
            with contextlib.suppress(OSError), open(path, "rb") as record:
                names = set(re.findall(rb"^[^/,\n]+", record.read(), re.M))
                found.setdefault(f"{folder}/", set()).update(map(os.fsdecode, names))
    return found


# Read at once: the probe asks from inside its wrapper of `open`.
_ELSEWHERE = packages_on(os.environ.get("PYTHONPATH", ""))


def within_packages(path: str) -> str:
    """Such as `torch/nn/init.py`; empty for a file that was not installed."""
    if usual := _USUAL_FOLDER.match(path):
        return path[usual.end() :]
    for folder, names in _ELSEWHERE.items():
        if path.startswith(folder) and path[len(folder) :].partition("/")[0] in names:
            return path[len(folder) :]
    return ""
