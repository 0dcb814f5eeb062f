"""List a real folder in a way that the guard lets pass."""

from __future__ import annotations

import contextlib
import os
import posix
import struct
from collections.abc import Callable
from typing import Any

from ...protocol.guard import UNTRAPPED, UNTRAPPED_LISTING

# Where the kernel's record of a folder's entry has its own size, and its name.
_SIZE_AT, _NAME_AT = 16, 19
# `os.listdir` has no argument that could carry the marker. Not every C library has this function.
_next_entries: Callable[[int, Any, Any], int] | None = None
with contextlib.suppress(ImportError, AttributeError):
    import ctypes

    _next_entries = ctypes.CDLL(None).getdents64


def names_in(folder: str) -> list[str]:
    """Its path must be absolute."""
    if _next_entries is None:
        return posix.listdir(folder)
    names, buffer = [], ctypes.create_string_buffer(UNTRAPPED_LISTING)
    descriptor = posix.open(folder, os.O_RDONLY | os.O_DIRECTORY, dir_fd=UNTRAPPED)
    try:
        while (size := _next_entries(descriptor, buffer, ctypes.c_size_t(len(buffer)))) > 0:
            entries, at = buffer.raw, 0
            while at < size:
                names.append(os.fsdecode(entries[at + _NAME_AT : entries.index(0, at + _NAME_AT)]))
                at += struct.unpack_from("H", entries, at + _SIZE_AT)[0]
    finally:
        posix.close(descriptor)
    if size < 0:
        return posix.listdir(folder)  # it raises the right error
    return [name for name in names if name not in (".", "..")]
