"""The main module for a `file.py:name` target: fetch the object and iterate a loader over it."""

from __future__ import annotations

import importlib
import inspect
import os
import sys
from types import ModuleType
from typing import Any

from ..integrations.torch import loaders as torch_loaders
from ..introspect.source import class_place
from ..lifecycle.crashes import TargetError
from ..loaders import capture
from ..loaders.tracked_loader import ASSUMED


def _import(location: str) -> ModuleType:
    if not location.endswith(".py") and not os.path.isfile(location):
        try:
            return importlib.import_module(location)
        except ModuleNotFoundError as error:
            if error.name and f"{location}.".startswith(f"{error.name}."):
                raise TargetError(f"no such file or module: {location}") from None
            raise
    # By the name that a spawned worker will import it under.
    folder, name = os.path.split(os.path.splitext(os.path.abspath(location))[0])
    sys.path.insert(0, folder)
    while os.path.isfile(os.path.join(folder, "__init__.py")):
        folder, package = os.path.split(folder)
        name = f"{package}.{name}"
    sys.path.insert(0, folder)
    taken_by = getattr(sys.modules[name], "__file__", "") if name in sys.modules else location
    has_dot = "." in os.path.splitext(os.path.basename(location))[0]
    if has_dot or os.path.realpath(taken_by or "") != os.path.realpath(location):
        raise TargetError(f"{location} cannot be imported under the name {name!r}; rename it")
    return importlib.import_module(name)


def _fetch(target: str) -> Any:
    import difflib

    location, _, name = target.rpartition(":")
    found: Any = _import(location)
    for part in name.split("."):
        if not hasattr(found, part):
            there = [n for n, value in vars(found).items() if _is_candidate(found, n, value)]
            close = difflib.get_close_matches(part, there, n=1)
            guess = f" Did you mean {close[0]!r}?" if close else ""
            listing = ", ".join(there) or "no dataset, loader or function"
            raise TargetError(f"{location} has no {part!r}.{guess} It has: {listing}")
        found = getattr(found, part)
    return found


def _is_candidate(module: Any, name: str, value: Any) -> bool:
    if name.startswith("_") or isinstance(value, (ModuleType, str, bytes)):
        return False
    if inspect.isclass(value) or inspect.isroutine(value):
        return getattr(value, "__module__", None) == getattr(module, "__name__", None)
    return _is_data(value)


def _is_data(value: Any) -> bool:
    is_container = hasattr(type(value), "__getitem__") or hasattr(type(value), "__iter__")
    return is_container and not inspect.isclass(value) and not isinstance(value, (str, bytes))


def _make(target: str) -> Any:
    found = _fetch(target)
    if not _is_data(found) and callable(found):
        try:
            inspect.signature(found).bind()
        except TypeError as error:
            hint = "Name a function that builds it with no arguments"
            raise TargetError(f"{target} cannot be called: {error}. {hint}") from None
        found = found()
    if not _is_data(found):
        raise TargetError(f"{target} is {type(found).__name__}, not a dataset or a loader")
    return found


def main() -> None:
    target, collate, batch_size = sys.argv[1:4]
    sys.argv = [target.rpartition(":")[0], *sys.argv[4:]]
    found = _make(target)
    loader_class = torch_loaders.loader_class()
    place = None
    if isinstance(found, loader_class):
        if collate or batch_size:
            raise TargetError(f"{target} is a loader: --collate and --batch-size are for datasets")
        loader = found
    else:
        collate_fn = _fetch(collate) if collate else None
        if collate and not callable(collate_fn):
            raise TargetError(f"--collate {collate} is {type(collate_fn).__name__}, not a function")
        loader = loader_class(found, int(batch_size or 8), num_workers=2, collate_fn=collate_fn)
        vars(loader)[ASSUMED] = True
        place = class_place(type(found))
    capture.examine_only(loader, target.rpartition(":")[2], place)


if __name__ == "__main__":
    main()
