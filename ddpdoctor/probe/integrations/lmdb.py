"""LMDB, which writes to its lock file even as it reads."""

from __future__ import annotations

import os
from typing import Any

from ..core.integration import Integration
from ..core.patching import Call, wrap
from ..guard import files, native
from ..loaders import pickling

_HANDLES = r"(builtins|lmdb.*)\.(Environment|Transaction|Cursor|_Database)"


def _lmdb_open(real: Call, path: Any, *args: Any, **kwargs: Any) -> Any:
    if not native.is_protected(path):
        return real(path, *args, **kwargs)
    kwargs.update(zip(("map_size", "subdir", "readonly"), args))
    in_folder = kwargs.get("subdir", True)
    data = os.path.join(os.fsdecode(path), "data.mdb") if in_folder else path
    if kwargs.get("readonly") or native.is_large(data):
        # Even a reader writes to the lock file.
        kwargs.update(readonly=True, lock=False)
        located = os.fsdecode(native.for_reading(data))
    else:
        if in_folder and kwargs.get("create", True) and not os.path.isdir(path):
            os.mkdir(path)
        located = files.writable(data, keep_content=True)
    return real(os.path.dirname(located) if in_folder else located, **kwargs)


INTEGRATION = Integration(
    "lmdb",
    "1",
    patches={"guard": [wrap("lmdb", "open", _lmdb_open)]},
    tells={pickling.KINDS: [pickling.by_class("lmdb", _HANDLES)]},
)
