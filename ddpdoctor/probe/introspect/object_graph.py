"""Walk what a dataset holds, naming each object by the path that the user would write."""

from __future__ import annotations

import functools
import io
import logging
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from types import FunctionType, MethodType, ModuleType
from typing import Any

from ..core.registry import Registry
from . import values

# Dicts in which a class keeps what users reach as attributes, as a module does its layers.
ATTRIBUTE_TABLES: Registry[str] = Registry()
_MAX_OBJECTS = 50_000
_ITEMS_PER_CONTAINER = 200
_OPAQUE = (*values.SCALARS, type, ModuleType, logging.Logger, logging.Handler, io.IOBase)


@dataclass
class Held:
    path: str
    value: Any
    parent: Held | None = None
    attribute: str = ""  # where the last step is an attribute of the parent

    def child(self, step: str, value: Any) -> Held:
        attribute = step[1:] if step.startswith(".") else ""
        return Held(self.path + step, value, self, attribute)

    def lineage(self) -> Iterator[Held]:
        held: Held | None = self
        while held is not None:
            yield held
            held = held.parent


def loader_roots(loader: Any) -> dict[str, Any]:
    """What a loader sends to each worker."""
    return {name: getattr(loader, name) for name in ("dataset", "collate_fn", "worker_init_fn")}


def children(value: Any, limit: int | None = None) -> Iterator[tuple[str, Any]]:
    cls = type(value)
    if issubclass(cls, _OPAQUE) or values.is_array(value):
        return
    if issubclass(cls, dict):
        for key, item in islice(dict.items(value), limit):
            yield values.key_step(key), item
    elif issubclass(cls, (list, tuple, set, frozenset, deque)):
        for position, item in enumerate(islice(value, limit)):
            yield f"[{position}]", item
    elif issubclass(cls, functools.partial):
        yield from ((".func", value.func), (".args", value.args), (".keywords", value.keywords))
    elif cls is MethodType:
        yield ".__self__", value.__self__
    elif cls is FunctionType:
        yield from _captured(value)
        return
    for name, item in values.attributes(value).items():
        if isinstance(item, dict) and name in ATTRIBUTE_TABLES:
            yield from ((f".{key}", member) for key, member in item.items())
        else:
            yield f".{name}", item


def _captured(function: FunctionType) -> Iterator[tuple[str, Any]]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        try:
            yield f"<closure {name}>", cell.cell_contents
        except ValueError:
            continue  # not yet assigned


def walk(roots: dict[str, Any]) -> Iterator[Held]:
    """Breadth first, so each object comes once, by its shortest path."""
    queue = deque(Held(name, value) for name, value in roots.items())
    seen: dict[int, Any] = {}
    while queue and len(seen) < _MAX_OBJECTS:
        held = queue.popleft()
        if id(held.value) in seen:
            continue
        seen[id(held.value)] = held.value
        yield held
        queue.extend(
            held.child(step, value)
            for step, value in children(held.value, _ITEMS_PER_CONTAINER)
            if not isinstance(value, values.SCALARS)
        )
