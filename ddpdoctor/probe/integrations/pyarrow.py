"""Arrow and Parquet, which open files in C++."""

from __future__ import annotations

from typing import Any

from ..core.integration import Integration
from ..core.patching import Call, replace, wrap
from ..guard import files, native


def _arrow_map(real: Call, path: Any, mode: str = "r") -> Any:
    return real(
        native.for_reading(path) if mode in ("r", "rb") else files.writable(path, True), mode
    )


def _os_file(base: Any) -> type:
    class OSFile(base):  # type: ignore[misc]
        def __new__(cls, path: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
            call = native.translating(native.for_mode(mode), 1, "path")
            return call(super().__new__, cls, path, mode, *args, **kwargs)

    return OSFile


INTEGRATION = Integration(
    "pyarrow",
    patches={
        "guard": [
            replace("pyarrow", "OSFile", _os_file),
            wrap("pyarrow", "memory_map", _arrow_map),
            native.reading("pyarrow", "input_stream", 0, "source"),
            native.writing("pyarrow.parquet", "ParquetWriter.__init__", 1, "where"),
            native.reading("pyarrow.parquet", "ParquetFile.__init__", 1, "source"),
            native.reading("pyarrow.parquet", "read_table", 0, "source"),
        ]
    },
)
