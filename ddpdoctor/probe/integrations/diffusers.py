"""Hugging Face's diffusers, whose pretrained weights a shape-only run does not read."""

from __future__ import annotations

from ..core.integration import Integration
from ..core.patching import replace
from .torch.dispatch.doing import loading_weights

INTEGRATION = Integration(
    "diffusers",
    patches={
        "devices": [
            replace(
                "diffusers.models.modeling_utils", "ModelMixin.from_pretrained", loading_weights
            )
        ]
    },
)
