"""h5py, which opens files in C, and whose handles cannot be pickled."""

from __future__ import annotations

from typing import Any

from ..core.integration import Integration
from ..core.patching import Call, wrap
from ..guard import files, native
from ..loaders import pickling


def _h5py_file(real: Call, self: Any, name: Any, mode: str = "r", *args: Any, **kw: Any) -> Any:
    if native.is_path(name):
        if mode in ("r+", "a") and native.is_protected(name) and native.is_large(name):
            mode = "r"
        name = native.for_reading(name) if mode == "r" else files.writable(name, mode != "w")
    return real(self, name, mode, *args, **kw)


INTEGRATION = Integration(
    "h5py",
    "3",
    patches={"guard": [wrap("h5py", "File.__init__", _h5py_file)]},
    tells={pickling.KINDS: [pickling.by_class("hdf5", r"h5py\..*")]},
)
