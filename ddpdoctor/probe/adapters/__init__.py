"""What differs between frameworks. Everything else sees a loader in torch's vocabulary."""

from __future__ import annotations

from typing import Any

from .base import Adapter

__all__ = ["Adapter", "is_a", "of", "view_of"]


def of(loader: Any) -> Adapter:
    adapter = getattr(type(loader), "adapter", None)
    if isinstance(adapter, Adapter):
        return adapter
    from .for_torch import ADAPTER

    return ADAPTER


def view_of(loader: Any) -> Any:
    if not is_a(loader, "DataLoader") or not hasattr(loader, "auto_collate_batch"):
        return loader
    from .for_paddle import View

    return View(loader)


def is_a(value: Any, name: str) -> bool:
    """Whether it is the framework's Subset, IterableDataset or the like."""
    return any(
        cls.__name__ == name and cls.__module__.startswith(("torch.", "paddle."))
        for cls in type(value).__mro__
    )
