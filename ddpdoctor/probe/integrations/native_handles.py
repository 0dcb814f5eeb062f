"""Libraries of which we know only that their objects hold a handle that cannot be pickled."""

from __future__ import annotations

from ..core.integration import Integration
from ..loaders import pickling

INTEGRATION = Integration(
    "libraries with native handles",
    tells={
        pickling.KINDS: [
            pickling.by_class("ctypes-library", r"_?cffi.*"),
            pickling.by_class("hdf5", r"tables\..*"),
            pickling.by_class("database", r"(psycopg|pymongo|pymysql|redis|sqlalchemy).*"),
        ]
    },
)
