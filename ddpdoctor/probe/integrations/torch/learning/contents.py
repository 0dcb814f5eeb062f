"""Note what is in each object that the job saves, for when it cannot be loaded."""

from __future__ import annotations

import os
import sys
from collections import Counter, OrderedDict, deque
from collections.abc import Iterator
from itertools import islice
from numbers import Integral
from typing import Any

from .....evidence.resuming import Contents
from ....core.process import process
from ....guard import files
from ....introspect import values

_CONTAINERS = (dict, OrderedDict, Counter, list, tuple, set)
_MOST_VALUES, _MOST_KEYS, _MOST_RECORDS = 20_000, 30, 100
_noted: list[str] = []


def _within(saved: Any) -> Iterator[tuple[str, Any]]:
    """The nearest first, each with the way to it."""
    waiting = deque([("checkpoint", saved)])
    while waiting:
        path, value = waiting.popleft()
        yield path, value
        if type(value) in _CONTAINERS:
            waiting += ((path + step, part) for step, part in values.parts(value, 1000) or ())


def _refused_types(parts: list[tuple[str, Any]]) -> dict[str, str]:
    """By what `weights_only` allows in this torch."""
    unpickler = sys.modules["torch"]._weights_only_unpickler
    allowed = {*unpickler._get_allowed_globals().values(), *_CONTAINERS, *values.SCALARS}
    allowed.update(getattr(unpickler, "_get_user_allowed_globals", dict)().values())
    found: dict[str, str] = {}
    for path, value in parts:
        if type(value) not in allowed:
            found.setdefault(values.type_name(value), path)
    return found


def note_save(saved: Any, file: Any) -> None:
    name = file if isinstance(file, (str, os.PathLike)) else getattr(file, "name", "")
    path = files.resolved(name) if name and not isinstance(name, int) else ""
    if len(_noted) < _MOST_RECORDS and not process.plan.side_run:
        _noted.append(path)
        keys = [key for key in saved if isinstance(key, str)] if isinstance(saved, dict) else []
        parts = list(islice(_within(saved), _MOST_VALUES))
        has_optimizer = any(type(value) is dict and "param_groups" in value for _, value in parts)
        numbers = [int(saved[key]) for key in keys if isinstance(saved[key], Integral)]
        refused, largest = _refused_types(parts), min(max(numbers, default=0), sys.maxsize)
        process.emit(Contents(path, keys[:_MOST_KEYS], refused, has_optimizer, largest))
