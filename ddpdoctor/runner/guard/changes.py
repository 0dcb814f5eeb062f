"""What an attempt changed, in the layer and really, for the report."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator

from ...protocol.view import Node, View, is_within, mode_of
from .layer import SHARED_MEMORY

# A new folder with more entries than this, such as an unpacked dataset, is named alone.
_MOST_ENTRIES = 1000


def diverted(view: View, of_interest: set[str]) -> list[str]:
    """The job's own folder first. Temporary files are left out, unless they are of interest."""
    temp, here = os.path.realpath(tempfile.gettempdir()), os.getcwd()
    paths = [
        p for p in _changed(view, view.root) if p in of_interest or not view.is_new_in(temp, p)
    ]
    return sorted(paths, key=lambda path: (not is_within(path, here), path))


def written(view: View) -> list[str]:
    """Allowed folders that were written, and what the caches have gained."""
    gained = (path for path in view.added if mode_of(path) and view.locate(path) == path)
    return sorted([*view.written, *(p for p in gained if not p.startswith(SHARED_MEMORY))])


def _changed(view: View, folder: Node) -> Iterator[str]:
    for node in folder.children.values():
        path = node.path
        if node.is_own:
            yield from _in_layer(view, path)
        elif node.origin is None:
            yield from [path] if os.path.lexists(path) else []
        else:
            yield from [path] if node.origin != path or node.mode is not None else []
            yield from _changed(view, node)


def _in_layer(view: View, path: str) -> Iterator[str]:
    yield from [path] if os.path.lexists(view.layer + path) or os.path.lexists(path) else []
    is_link = os.path.islink(view.layer + path)
    for parent, folders, files in () if is_link else os.walk(view.layer + path):
        if len(folders) + len(files) > _MOST_ENTRIES:
            folders.clear()
        else:
            yield from (f"{view.seen_of(parent)}/{name}" for name in [*folders, *files])
