"""Send calls that open files in C through the scratch layer, by changing their path argument."""

from __future__ import annotations

import functools
import os
from typing import Any

from ..core import patching
from ..core.patching import Call, Patch, wrap
from ..core.process import process
from . import files
from .layer import is_too_large_to_copy


def is_path(value: Any) -> bool:
    name = os.fsdecode(value) if isinstance(value, (str, bytes, os.PathLike)) else ""
    return bool(name) and "://" not in name


def for_reading(path: Any) -> Any:
    files.note_read(path)
    try:
        return files.readable(path)
    except OSError:
        # The job deleted it, so give a path that is missing.
        return process.folder.layer + files.resolved(path)


def for_writing(path: Any) -> Any:
    try:
        return files.writable(path)
    except (FileNotFoundError, NotADirectoryError):
        return for_reading(path)  # the library reports the missing folder in its own way


def for_mode(mode: str | None) -> Call:
    mode = mode or "r"
    if mode[0] in "wx":
        return for_writing
    is_changed = mode[0] == "a" or "+" in mode
    return functools.partial(files.writable, keep_content=True) if is_changed else for_reading


def translating(translate: Call, position: int, keyword: str) -> Call:
    def call(real: Call, /, *args: Any, **kwargs: Any) -> Any:
        if len(args) > position and is_path(args[position]):
            args = (*args[:position], translate(args[position]), *args[position + 1 :])
        elif is_path(kwargs.get(keyword)):
            kwargs[keyword] = translate(kwargs[keyword])
        try:
            return real(*args, **kwargs)
        except Exception as failure:
            failure.from_system = True  # type: ignore[attr-defined]
            raise

    return call


def reading(module: str, target: str, position: int, keyword: str) -> Patch:
    """For a call that reads the file named by this argument. A method's `self` has position 0."""
    return wrap(module, target, translating(for_reading, position, keyword))


def writing(module: str, target: str, position: int, keyword: str) -> Patch:
    return wrap(module, target, translating(for_writing, position, keyword))


def _for_library(name: Any) -> Any:
    return files.readable(name) if "/" in os.fsdecode(name) else name


def is_protected(path: Any) -> bool:
    return is_path(path) and not files.layer().passes_through(files.resolved(path))


def is_large(path: Any) -> bool:
    return is_too_large_to_copy(files.layer().locate(files.resolved(path)))


def _sqlite_connect(real: Call, database: Any, *args: Any, **kwargs: Any) -> Any:
    name, query = os.fsdecode(database), ""
    if kwargs.get("uri") and name.startswith("file:"):
        from urllib.parse import unquote, urlsplit

        parts = urlsplit(name)
        name, query = unquote(parts.path), parts.query
    if name in ("", ":memory:") or "mode=memory" in query or not is_protected(name):
        return real(database, *args, **kwargs)
    from urllib.parse import quote

    if is_large(name):
        located, query = os.path.abspath(for_reading(name)), "mode=ro&immutable=1"
    else:
        try:
            located = files.writable(name, keep_content=True)
        except FileNotFoundError:
            return real(database, *args, **kwargs)
        if os.path.exists(name + "-wal"):
            files.writable(name + "-wal", keep_content=True)
    return real(f"file:{quote(located)}?{query}", *args, **{**kwargs, "uri": True})


def install() -> None:
    patching.install(
        wrap("sqlite3", "connect", _sqlite_connect, also_in="sqlite3.dbapi2"),
        wrap("ctypes", "CDLL.__init__", translating(_for_library, 1, "name")),
    )
