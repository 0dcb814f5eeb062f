"""The Hugging Face hub: which of its commands and requests only read."""

from __future__ import annotations

from ..core.integration import Integration
from ..guard import network

INTEGRATION = Integration(
    "huggingface_hub",
    "2.8",
    tells={
        network.READING_POSTS: ["/paths-info/"],
        # With this token it uploads from native code, which the guard does not see.
        network.UPLOADING_GETS: ["/xet-write-token/"],
    },
)
