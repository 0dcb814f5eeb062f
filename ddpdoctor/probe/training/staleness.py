"""Notice that a dataset has changed since its persistent workers got their copies."""

from __future__ import annotations

import contextlib
import dis
import reprlib
import sys
from collections.abc import Iterator
from dataclasses import replace
from types import FunctionType, SimpleNamespace
from typing import Any
from weakref import WeakKeyDictionary

from ...evidence.rehearsal import StaleState
from ..core.process import process
from ..introspect import object_graph, source, values

_NOT_LOADING = ("__init__", "__len__", "__repr__", "__getstate__", "state_dict")
_LOADING = ("__getitem__", "__iter__", "__call__")
_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_Name = tuple[Any, ...]
_Snapshot = dict[str, tuple[int, str, object_graph.Held]]
_as_copied: WeakKeyDictionary[Any, _Snapshot] = WeakKeyDictionary()


def _uses(function: FunctionType) -> Iterator[tuple[_Name, bool]]:
    """Each `.name`, `.name.part` and `.name["part"]` in it, and whether it is assigned there."""
    steps = [step for step in dis.get_instructions(function) if step.opname != "EXTENDED_ARG"]
    for step, second, third in zip(steps, steps[1:], [*steps[2:], steps[-1]]):
        if step.opname in (*_LOADS, "STORE_ATTR"):
            yield (step.argval,), step.opname == "STORE_ATTR"
        if step.opname != "LOAD_ATTR":
            continue
        if second.opname in _LOADS and second.argval == "get" and third.opname == "LOAD_CONST":
            yield (step.argval, third.argval), False
        elif second.opname in ("LOAD_ATTR", "STORE_ATTR"):
            yield (step.argval, second.argval), second.opname == "STORE_ATTR"
        elif second.opname == "LOAD_CONST" and isinstance(second.argval, str):
            is_read = third.opname == "BINARY_SUBSCR" or third.argrepr == "[]"
            yield (step.argval, second.argval), not is_read


def _read_by_loading(cls: type) -> set[_Name]:
    """What its methods read, and `__getitem__` does not set for itself."""
    read, written = set(), set()
    for name, member in (item for base in cls.__mro__ for item in vars(base).items()):
        member = member.fget if isinstance(member, property) else member
        if isinstance(member, FunctionType) and name not in _NOT_LOADING and name[:4] != "set_":
            for used, is_assigned in _uses(member):
                if not is_assigned:
                    read.add(used)
                elif name in _LOADING:
                    written.add(used)
    return read - written


def _arguments_class() -> Any:
    return getattr(sys.modules.get("argparse"), "Namespace", ())


def _settings(owner: object_graph.Held, read: set[_Name]) -> Iterator[object_graph.Held]:
    """Attributes; and the plain values in those that are a dict or a namespace."""
    own = values.attributes(owner.value)
    for name, *part in sorted((used for used in read if used[0] in own), key=str):
        held = owner.child(f".{name}", own[name])
        if not part:
            yield held
        elif isinstance(held.value, (dict, SimpleNamespace, _arguments_class())):
            is_dict = isinstance(held.value, dict)
            parts: Any = held.value if is_dict else vars(held.value)
            value = dict.get(parts, part[0], ())
            if isinstance(value, values.SCALARS):
                yield held.child(values.key_step(part[0]) if is_dict else f".{part[0]}", value)


def _is_shared(value: Any) -> bool:
    return values.is_shared(value) or type(value).__module__.startswith(
        ("multiprocessing", "ctypes", "mmap")
    )


def _snapshot(loader: Any) -> _Snapshot:
    taken: _Snapshot = {}
    read: dict[type, set[_Name]] = {}
    for held in object_graph.walk(object_graph.loader_roots(loader)):
        own = values.attributes(held.value)
        if not own or any(_is_shared(link.value) for link in held.lineage()):
            continue
        cls = type(held.value)
        read[cls] = read.get(cls) or _read_by_loading(cls)
        for setting in _settings(held, read[cls]):
            value = setting.value
            is_data = isinstance(value, (*values.SCALARS, list, tuple)) or values.is_array(value)
            if not _is_shared(value):
                with contextlib.suppress(Exception):
                    digest = values.digest(value) if is_data else id(value)
                    text = (
                        reprlib.repr(value)
                        if isinstance(value, values.SCALARS)
                        else values.look(value)
                    )
                    taken[setting.path] = (digest, text, replace(setting, value=None))
    return taken


def note_epoch(key: str, loader: Any) -> None:
    if not (loader.persistent_workers and loader.num_workers):
        return
    now = _snapshot(loader)
    copied = _as_copied.setdefault(getattr(loader, "real", loader), now)
    changed = [path for path in now if path in copied and now[path][0] != copied[path][0]]
    for path in changed[:1]:
        place = source.changed_at(now[path][2])
        process.emit(StaleState(key, path, copied[path][1], now[path][1], place))
