"""The job's models and optimizers, and the names by which its code knows them."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from itertools import islice
from typing import Any
from weakref import WeakValueDictionary

from ....core import frames
from ....introspect import object_graph, values
from ....training.counters import counters

# Layers that only wrap a model.
_WRAPPED = ("module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")
_DEPTH, _ITEMS, _MOST_LOOKED_AT = 2, 50, 5000

# All by id, as a subclass need not be hashable. No parameter is held, even weakly: the job may
# free it, and torch cannot swap one to which there is a weak reference.
layers_run: WeakValueDictionary[int, Any] = WeakValueDictionary()
optimizers: WeakValueDictionary[int, Any] = WeakValueDictionary()
# Those whose weights were loaded or copied.
_given_weights: WeakValueDictionary[int, Any] = WeakValueDictionary()


def note_run(layer: Any) -> None:
    """With its parts, which it may use without calling them."""
    if id(layer) not in layers_run:
        layers_run.update({id(part): part for part in layer.modules()})


def note_given_weights(model: Any) -> None:
    with contextlib.suppress(AttributeError):  # one that is being unpickled may be half there
        _given_weights.update({id(layer): layer for layer in model.modules()})


def was_given_weights(layer: Any) -> bool:
    return id(layer) in _given_weights


def own_parameters(layer: Any) -> list[tuple[str, Any]]:
    return [(name, p) for name, p in layer._parameters.items() if p is not None]


def _is_layer(value: Any) -> bool:
    return issubclass(type(value), sys.modules["torch"].nn.Module)


def _in_variables() -> list[tuple[str, Any]]:
    """The models in the job's variables, or in what those hold; the nearest first."""
    running = frames.running_user_frames()[::-1]
    scopes = [*map(frames.variables, running), *(frame.f_globals for frame in running)]
    level = [item for scope in scopes for item in scope.items() if not item[0].startswith("__")]
    found = []
    for _ in range(_DEPTH + 1):
        found += [(name, value) for name, value in level if _is_layer(value)]
        inside = (
            (name + step, part)
            for name, value in level
            if not _is_layer(value)
            for step, part in object_graph.children(value, _ITEMS)
            if not isinstance(part, values.SCALARS)
        )
        level = list(islice(inside, _MOST_LOOKED_AT))
    return found


def _name_layers(path: str, layer: Any, named: dict[int, tuple[str, Any]]) -> None:
    if id(layer) in named:
        return
    named[id(layer)] = path, layer
    for name, part in layer._modules.items():
        if _is_layer(part):
            _name_layers(path if name in _WRAPPED else f"{path}.{name}", part, named)
    for name, held in vars(layer).items():  # torch does not know of layers in a plain list
        if type(held) in (list, tuple, dict) and not name.startswith("_"):
            for step, part in object_graph.children(held, _ITEMS):
                if _is_layer(part):
                    _name_layers(f"{path}.{name}{step}", part, named)


def named_layers() -> dict[int, tuple[str, Any]]:
    """By id, each under the name of the largest model that has it."""
    roots = _in_variables() + [(type(model).__name__, model) for model in counters.models]
    sizes = {id(root): sum(1 for _ in root.parameters()) for _, root in roots}
    named: dict[int, tuple[str, Any]] = {}
    for name, root in sorted(roots, key=lambda pair: -sizes[id(pair[1])]):
        _name_layers(name, root, named)
    return named


def named_parameters() -> Iterator[tuple[str, Any, Any]]:
    """Each with its layer."""
    for path, layer in named_layers().values():
        yield from ((f"{path}.{name}", p, layer) for name, p in own_parameters(layer))


def names_of(parameters: list[Any]) -> list[str]:
    names: dict[int, str] = {}
    for name, parameter, _ in named_parameters():
        names.setdefault(id(parameter), name)
    return [names.get(id(p), f"parameter {n}") for n, p in enumerate(parameters)]


def variable_of(value: Any) -> str:
    """What holds it in the innermost of the job's running functions."""
    for frame in frames.running_user_frames()[:1]:
        own = frames.variables(frame)
        attributes = {f"self.{n}": held for n, held in values.attributes(own.get("self")).items()}
        for name, held in (*own.items(), *attributes.items(), *frame.f_globals.items()):
            if held is value:
                return name
    return ""
