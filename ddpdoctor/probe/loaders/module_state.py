"""Record the module-level values that loading reads. A spawned worker imports them afresh."""

from __future__ import annotations

import builtins
import contextlib
import dis
import reprlib
import sys
from collections.abc import Iterator
from types import CodeType, FrameType, ModuleType
from typing import Any

from ...evidence.base import Frame
from ...evidence.loaders import Global
from ...protocol.installed import within_packages
from ..core import events, frames, patching
from ..core.patching import Call, wrap
from ..core.process import process
from ..introspect import source, values
from . import generators

Key = tuple[str, str]
Snapshot = dict[Key, tuple[int, str]]
_UNDEFINED = object()
# Module variables that differ from the launcher's, since this rank imported them afresh.
_lost: Snapshot = {}
# The parent's module variables, which travel in a spawned child's preparation data.
_in_launcher: Snapshot = {}
_PREPARATION_KEY = "ddpdoctor_globals"


def _module_name(name: str) -> str:
    return "__main__" if name == "__mp_main__" else name


def _is_data(value: Any) -> bool:
    return not isinstance(value, ModuleType) and not callable(value)


class _Text(reprlib.Repr):
    def repr1(self, value: Any, level: int) -> str:
        """Printing a tensor would use its device, and so would an object that prints its own."""
        if values.is_array(value) and values.device_of(value) is not None:
            return values.look(value)
        with values.unobserved():
            return super().repr1(value, level)


def _describe(value: Any) -> tuple[int, str]:
    if value is _UNDEFINED:
        return 0, "undefined"
    own = values.attributes(value)
    if isinstance(value, (*values.SCALARS, list, tuple, dict, set)):
        text = _Text().repr(value)
    elif own and not callable(value) and not values.is_array(value):
        text = f"{type(value).__name__}({_Text().repr(own)})"
    else:
        text = values.function_name(value) if callable(value) else values.look(value)
    return values.digest(value), text


def _snapshot() -> Snapshot:
    taken: Snapshot = {}
    for module_name, module in source.user_modules():
        for name, value in list(vars(module).items()):
            if not name.startswith("__") and _is_data(value):
                with contextlib.suppress(Exception):
                    taken[_module_name(module_name), name] = _describe(value)
    return taken


class Tracer:
    """Notes each value before the first function that reads it runs."""

    def __init__(self) -> None:
        self._seen_code: set[CodeType] = set()
        self._read: dict[Key, tuple[Global, Any, str]] = {}

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        earlier: Any = sys.getprofile()
        sys.setprofile(self._on_event)
        try:
            yield
        finally:
            if hasattr(earlier, "enable") and not callable(earlier):  # cProfile, before Python 3.12
                earlier.enable()
            else:
                sys.setprofile(earlier)

    def result(self) -> list[Global]:
        for entry, namespace, name in self._read.values():
            entry.written = _describe(namespace.get(name, _UNDEFINED))[0] != entry.digest
        return [entry for entry, _, _ in self._read.values()]

    def _on_event(self, frame: FrameType, event: str, argument: Any) -> None:
        code = frame.f_code
        if event != "call" or code in self._seen_code or code.co_name == "<module>":
            return
        self._seen_code.add(code)
        with contextlib.suppress(Exception):
            if frames.is_user_file(code.co_filename):
                self._note_user_reads(frame)
            elif within_packages(code.co_filename):
                self._note_library_switches(frame)

    def _note_library_switches(self, frame: FrameType) -> None:
        """Module-level settings such as LOAD_TRUNCATED_IMAGES."""
        namespace = frame.f_globals
        for name in frame.f_code.co_names:
            is_setting = name.isupper() and not name.startswith("_")
            if is_setting and isinstance(namespace.get(name, ()), (int, type(None))):
                self._note(namespace["__name__"], name, namespace, name, None)

    def _note_user_reads(self, frame: FrameType) -> None:
        code, namespace = frame.f_code, frame.f_globals
        module = namespace.get("__name__", "")
        instance = frame.f_locals.get(code.co_varnames[0]) if code.co_argcount else None
        lines = dict(dis.findlinestarts(code))
        line, holder = code.co_firstlineno, None
        for instruction in dis.get_instructions(code):
            line = lines.get(instruction.offset) or line
            place = frames.frame_at(code.co_filename, line, code.co_name)
            name, operation = instruction.argval, instruction.opname
            if operation == "LOAD_GLOBAL" and (name in namespace or not hasattr(builtins, name)):
                holder = namespace.get(name)
                if not isinstance(holder, (ModuleType, type)):
                    self._note(module, name, namespace, name, place)
            elif operation in ("LOAD_ATTR", "LOAD_METHOD") and holder is not None:
                holder = self._note_member(holder, name, place)
            else:
                is_self = operation.startswith("LOAD_FAST") and code.co_varnames[:1] == (name,)
                holder = instance if is_self else None

    def _note_member(self, holder: Any, name: str, place: Frame) -> Any:
        """Follow `config.SCALE`, `Config.scale`, or `self.scale` where the class holds it."""
        if isinstance(holder, ModuleType):
            value = vars(holder).get(name)
            is_users = frames.is_user_file(vars(holder).get("__file__") or "<built-in>")
            if is_users and not isinstance(value, (ModuleType, type)):
                self._note(holder.__name__, name, vars(holder), name, place)
            return value
        if name not in values.attributes(holder):
            for cls in (holder if isinstance(holder, type) else type(holder)).__mro__:
                value = vars(cls).get(name, len)
                if _is_data(value) and not hasattr(value, "__get__"):
                    self._note(cls.__module__, f"{cls.__name__}.{name}", vars(cls), name, place)
        return None

    def _note(
        self, module: str, label: str, namespace: Any, name: str, place: Frame | None
    ) -> None:
        key = (_module_name(module), label)
        if key in self._read:
            return
        value = namespace.get(name, _UNDEFINED)
        digest, text = _describe(value)
        fresh_digest, in_launcher = _lost.get(key, (None, ""))
        entry = Global(key[0], label, digest, text, place)
        entry.generator = generators.type_of(value) is not None
        entry.in_launcher = in_launcher if fresh_digest == digest else ""
        self._read[key] = (entry, namespace, name)


def _preparation_data(real: Call, name: str) -> dict[str, Any]:
    return {**real(name), _PREPARATION_KEY: {} if process.is_loading() else _snapshot()}


def _prepare(real: Call, data: dict[str, Any]) -> None:
    _in_launcher.update(data.get(_PREPARATION_KEY, {}))
    real(data)


def _note_what_was_lost() -> None:
    mine = _snapshot() if _in_launcher else {}
    for key, (digest, _) in mine.items():
        if key in _in_launcher and _in_launcher[key][0] != digest:
            _lost[key] = (digest, _in_launcher[key][1])


def install() -> None:
    events.child_started.add(_note_what_was_lost)
    patching.install(
        wrap("multiprocessing.spawn", "get_preparation_data", _preparation_data),
        wrap("multiprocessing.spawn", "prepare", _prepare),
    )
