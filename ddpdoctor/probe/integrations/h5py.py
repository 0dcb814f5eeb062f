"""h5py, which opens files in C, and whose handles cannot be pickled."""

from __future__ import annotations

import os
from typing import Any

from ...protocol.guard import LARGEST_COPY
from ..core.integration import Integration
from ..core.patching import Call, wrap
from ..guard import files, native
from ..loaders import pickling


def _h5py_file(real: Call, self: Any, name: Any, mode: str = "r", *args: Any, **kw: Any) -> Any:
    native.note_opening(name, mode)
    # The guard would open it read-only, and HDF5 writes to a file even if the job only reads.
    if mode in ("r+", "a") and isinstance(name, (str, bytes, os.PathLike)) and _is_too_large(name):
        mode = "r"
    return real(self, name, mode, *args, **kw)


def _is_too_large(name: Any) -> bool:
    is_large = os.path.isfile(name) and os.path.getsize(name) > LARGEST_COPY
    return is_large and files.is_unchanged(name) and files.is_protected(files.resolved(name))


INTEGRATION = Integration(
    "h5py",
    "3",
    patches={"guard": [wrap("h5py", "File.__init__", _h5py_file)]},
    tells={pickling.KINDS: [pickling.by_class("hdf5", r"h5py\..*")]},
)
