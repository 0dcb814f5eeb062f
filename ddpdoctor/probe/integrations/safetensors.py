"""safetensors, which opens files in Rust."""

from __future__ import annotations

from typing import Any

from ..core.integration import Integration
from ..core.patching import Call, wrap
from ..core.process import process
from ..guard import native
from ..training import checkpoints


def _save(real: Call, /, *args: Any, **kwargs: Any) -> Any:
    if not process.plan.shape_only:
        return real(*args, **kwargs)
    from .torch.shape_only import sparse_files

    return sparse_files.save(real, *args, **kwargs)


INTEGRATION = Integration(
    "safetensors",
    patches={
        "guard": [
            native.writing("safetensors", "serialize_file", 1, "filename"),
            native.reading("safetensors", "safe_open", 0, "filename"),
        ],
        "devices": [wrap("safetensors.torch", "save_file", _save)],
    },
    tells={checkpoints.EXTENSIONS: [".safetensors"]},
)
