"""safetensors, which opens files in Rust."""

from __future__ import annotations

from ..core.integration import Integration
from ..guard import native
from ..training import checkpoints

INTEGRATION = Integration(
    "safetensors",
    patches={
        "guard": [
            native.writing("safetensors", "serialize_file", 1, "filename"),
            native.reading("safetensors", "safe_open", 0, "filename"),
        ]
    },
    tells={checkpoints.EXTENSIONS: [".safetensors"]},
)
