"""Find datasets that the script has built, but gives a loader only after training has begun."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from ..core import frames
from ..introspect import object_graph
from . import adapters
from .datasets import is_empty_part
from .tracked_loader import ASSUMED

_MEMBERS = 100


def datasets(in_use: Iterable[Any], among: dict[str, Any] | None = None) -> dict[str, Any]:
    """The datasets with no loader, by variable name. One inside another dataset is left out."""
    found: dict[int, tuple[str, Any]] = {}
    for name, value in _variables() if among is None else among.items():
        if adapters.is_a(value, "Dataset") and not is_empty_part(value):
            found.setdefault(id(value), (name, value))
    covered = {id(held.value) for data in in_use if found for held in object_graph.walk({"": data})}
    for key, (_, dataset) in found.items():
        if key not in covered:
            covered.update(
                id(held.value) for held in object_graph.walk({"": dataset}) if held.parent
            )
    return {name: dataset for key, (name, dataset) in found.items() if key not in covered}


def _variables() -> Iterator[tuple[str, Any]]:
    """The variables of the user's running functions, outermost first, and their members."""
    running = frames.running_user_frames()
    named = [item for each in running[::-1] for item in list(each.f_locals.items())]
    yield from named
    for name, value in named:
        yield from ((name + step, item) for step, item in object_graph.children(value, _MEMBERS))


def loader_for(dataset: Any) -> Any:
    """A loader that makes no batches, since the job's collate function is not known."""
    loader = adapters.of(dataset).loader_for(dataset)
    vars(loader)[ASSUMED] = True
    return loader
