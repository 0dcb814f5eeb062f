"""LMDB, whose handles cannot be pickled."""

from __future__ import annotations

from ..core.integration import Integration
from ..loaders import pickling

_HANDLES = r"(builtins|lmdb.*)\.(Environment|Transaction|Cursor|_Database)"

INTEGRATION = Integration(
    "lmdb", "1", tells={pickling.KINDS: [pickling.by_class("lmdb", _HANDLES)]}
)
