"""Spare Python's imports their traps. Importing a framework looks at thousands of files."""

from __future__ import annotations

import contextlib
import functools
import io
import os
from typing import Any

from ..core import patching
from ..core.patching import Call, replace, wrap
from ..introspect import folders
from . import files

_IMPORTER = "_frozen_importlib_external"


def _read_module(real: Call, loader: Any, path: Any) -> Any:
    try:
        descriptor = files.open_untrapped(path, os.O_RDONLY)
    except (OSError, ValueError):
        return real(loader, path)
    with io.FileIO(descriptor) as file:
        return file.read()


def _fill_cache(real: Call, finder: Any) -> None:
    with contextlib.suppress(OSError, ValueError):
        if folder := files.if_untouched(finder.path):
            finder._path_cache = set(folders.names_in(folder))
            return
    real(finder)


def install() -> None:
    files.view()
    patching.install(
        replace(_IMPORTER, "_path_stat", lambda real: functools.partial(files.status_of, True)),
        wrap(_IMPORTER, "FileLoader.get_data", _read_module),
        wrap(_IMPORTER, "FileFinder._fill_cache", _fill_cache),
    )
