"""Find datasets that the script has built, but gives a loader only after training has begun."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator
from typing import Any

from .. import adapters, frames, holdings
from .subject import ASSUMED, length_of

_MEMBERS = 100


def datasets(in_use: Iterable[Any]) -> dict[str, Any]:
    """By the user's name for each. A part of another dataset is left to that one."""
    found: dict[int, tuple[str, Any]] = {}
    for name, value in _variables():
        if adapters.is_a(value, "Dataset") and length_of(value) != 0:
            found.setdefault(id(value), (name, value))
    covered = {id(held.value) for data in in_use if found for held in holdings.walk({"": data})}
    for key, (_, dataset) in found.items():
        if key not in covered:
            covered.update(id(held.value) for held in holdings.walk({"": dataset}) if held.parent)
    return {name: dataset for key, (name, dataset) in found.items() if key not in covered}


def _variables() -> Iterator[tuple[str, Any]]:
    """Those of the user's running functions, outermost first, and what they hold directly."""
    running = frames.running_user_frames()
    named = [item for each in running[::-1] for item in list(each.f_locals.items())]
    yield from named
    for name, value in named:
        yield from ((name + step, item) for step, item in holdings.children(value, _MEMBERS))


def loader_for(dataset: Any) -> Any:
    """It makes no batches, as the job's collate function is not known."""
    is_paddles = any(cls.__module__.startswith("paddle.") for cls in type(dataset).__mro__)
    module = sys.modules["paddle.io" if is_paddles else "torch.utils.data"]
    loader = module.DataLoader(dataset, batch_size=None)
    vars(loader)[ASSUMED] = True
    return loader
