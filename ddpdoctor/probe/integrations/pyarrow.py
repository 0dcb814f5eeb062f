"""Parquet, whose files Arrow opens in C++."""

from __future__ import annotations

from ..core.integration import Integration
from ..guard import native

INTEGRATION = Integration(
    "pyarrow",
    patches={
        "guard": [
            native.writing("pyarrow.parquet", "ParquetWriter.__init__", 1, "where"),
            native.reading("pyarrow.parquet", "ParquetFile.__init__", 1, "source"),
            native.reading("pyarrow.parquet", "read_table", 0, "source"),
        ]
    },
)
