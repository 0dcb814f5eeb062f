"""Raise what a real device would for a misplaced tensor, and say which tensor that is."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Iterator
from typing import Any

from .....evidence.base import Misplaced
from ....core import frames
from ....devices.context import rule_error
from ....introspect import values
from . import host, marks

_MOST_ITEMS = 64


def error(
    tensor: Any, message: str, cls: type[Exception] = RuntimeError, name: str = ""
) -> Exception:
    with values.unobserved():
        origin = host.origin_of(tensor) or host.Origin()
        place = frames.frame_at(*origin[:3]) if origin.file else None
        device = str(marks.device_of(tensor) or "cpu")
        name, is_attribute = (name, False) if name else _name(tensor)
        found = Misplaced(name, values.look(tensor), device, place, origin.how, is_attribute)
    raised = rule_error(cls, message)
    raised.misplaced = found  # type: ignore[attr-defined]
    return raised


def _name(tensor: Any) -> tuple[str, bool]:
    """Also whether it is a module's attribute that is neither parameter nor buffer.

    The tensor itself goes before a view of it, and that before what was computed from it.
    """
    storage, origin = marks.storage_of(tensor), host.origin_of(tensor)
    held = [entry for entry in _held() if host.is_plain(entry[1])]
    for is_it in (
        lambda other: marks.storage_of(other) is storage and other.numel() >= tensor.numel(),
        lambda other: origin is not None and host.origin_of(other) is origin,
    ):
        found = [(is_local, name, loose) for name, other, is_local, loose in held if is_it(other)]
        if found:
            _, name, is_loose = min(found, key=lambda entry: entry[0])
            return name, is_loose
    return "", False


def _held() -> Iterator[tuple[str, Any, bool, bool]]:
    """A name, its value, whether it is a mere variable, and whether a module fails to move it."""
    torch = sys.modules["torch"]
    running = [frame for frame, _ in traceback.walk_stack(sys._getframe())]
    owners = {id(f.f_locals.get("self")): f.f_locals.get("self") for f in reversed(running)}
    for owner in owners.values():
        if isinstance(owner, torch.nn.Module):
            yield from _of_model(owner)
        elif isinstance(owner, torch.optim.Optimizer):
            for state in getattr(owner, "state", {}).values():
                for key, value in state.items() if isinstance(state, dict) else ():
                    yield f"the optimizer's {key}", value, False, False
    for frame in frames.running_user_frames():
        for name, value in list(frame.f_locals.items()):
            yield name, value, True, False
            if isinstance(value, torch.nn.Module) and name != "self":
                yield from ((n, v, True, loose) for n, v, _, loose in _of_model(value, name))
            elif name == "self":
                for attribute, inner in values.attributes(value).items():
                    yield f"self.{attribute}", inner, False, False
            elif type(value) in (list, tuple, dict) and len(value) <= _MOST_ITEMS:
                for key, inner in value.items() if type(value) is dict else enumerate(value):
                    yield f"{name}[{key!r}]", inner, True, False


def _of_model(model: Any, name: str = "") -> Iterator[tuple[str, Any, bool, bool]]:
    if "_modules" not in vars(model):  # its constructor has only begun
        return
    while type(model).__module__.startswith("torch.") and "module" in model._modules:
        model = model.module
    for path, layer in model.named_modules(prefix=name or type(model).__name__):
        for attribute, value in (*layer._parameters.items(), *layer._buffers.items()):
            yield f"{path}.{attribute}", value, False, False
        for attribute, value in vars(layer).items():
            yield f"{path}.{attribute}", value, False, True
            for n, item in enumerate(value[:_MOST_ITEMS]) if type(value) in (list, tuple) else ():
                yield f"{path}.{attribute}[{n}]", item, False, True
                if isinstance(item, sys.modules["torch"].nn.Module):
                    for inner, weight in item.named_parameters():
                        yield f"{path}.{attribute}[{n}].{inner}", weight, False, True
