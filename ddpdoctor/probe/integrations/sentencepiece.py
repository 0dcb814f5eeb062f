"""SentencePiece, which reads its model in C++."""

from __future__ import annotations

from ..core.integration import Integration
from ..guard import native

INTEGRATION = Integration(
    "sentencepiece",
    patches={
        "guard": [
            native.reading("sentencepiece", "SentencePieceProcessor.LoadFromFile", 1, "filename")
        ]
    },
)
