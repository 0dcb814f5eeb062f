"""Hugging Face's tokenizers, one of which is saved with every checkpoint of a language model."""

from __future__ import annotations

from typing import Any

from ..core import patching
from ..core.integration import Integration
from ..core.patching import Call, replace
from ..guard import native


def _from_file(original: Call) -> Any:
    return staticmethod(
        patching.wrapping(original, native.translating(native.for_reading, 0, "path"))
    )


INTEGRATION = Integration(
    "tokenizers",
    "0.23",
    patches={
        "guard": [
            native.writing("tokenizers", "Tokenizer.save", 1, "path"),
            replace("tokenizers", "Tokenizer.from_file", _from_file),
        ]
    },
)
