"""The form in which one library is described to the probe."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from . import patching
from .patching import Patch
from .registry import Registry

# features.py says which commands install each of these, and in which order.
Feature = Literal[
    "shutdown", "guard", "script", "launch", "devices", "loaders", "matrix", "scan", "first-step",
    "seeding", "shortening", "training",
]  # fmt: skip


@dataclass(frozen=True)
class Integration:
    library: str
    # Shown beside a patch that could not be applied. Empty where no version is tested.
    tried_versions: str = ""
    # If a module that a patch needs is gone from a framework, the run is incomplete.
    is_framework: bool = False
    # Installed along with the feature that they serve.
    patches: Mapping[Feature, Sequence[Patch]] = field(default_factory=dict)
    # What it adds to the features' registries and events, whatever the command.
    tells: Mapping[Registry[Any], Sequence[Any]] = field(default_factory=dict)

    def register(self) -> None:
        for registry, items in self.tells.items():
            registry.add(*items)

    def install(self, feature: Feature) -> None:
        patches = self.patches.get(feature, ())
        patching.install(
            *patches,
            library=self.library,
            tried_versions=self.tried_versions,
            is_framework=self.is_framework,
            protects=feature == "guard",
        )
