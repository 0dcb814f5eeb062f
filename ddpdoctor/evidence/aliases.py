"""Names that earlier releases had in `evidence` and `finding`, kept working for plug-ins.

ddpdoctor's own code uses none of them. They are added at run time, so mypy rejects any such use.
"""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from .base import Attribution, Cause, Failure
from .collective_matcher import Divergence
from .job import Crash
from .loaders import Trial, TrialEnded

# All paths are below `ddpdoctor`. A new place is imported only when a plug-in asks for the old.
_MOVED_MODULES = {
    "evidence.commands": "protocol.commands",
    "evidence.ledger": "evidence.collective_matcher",
    "evidence.leftovers": "protocol.leftovers",
    "evidence.log": "protocol.log",
    "evidence.plan": "protocol.plan",
    "evidence.pulse": "protocol.heartbeat",
    "evidence.stacks": "protocol.stacks",
}
_MOVED_NAMES = {
    "evidence.commands": {
        "FILE_COMMANDS": "evidence.aliases:_FILE_COMMANDS",
        "GUARDED": "protocol.commands:REFUSABLE",
    },
    "evidence.job": {"Gap": "evidence.job:NotExamined"},
    "evidence.ledger": {"Ledger": "evidence.collective_matcher:CollectiveMatcher"},
    "evidence.loaders": {
        "Pulse": "protocol.heartbeat:Heartbeat",
        "STAGES": "protocol.heartbeat:STAGES",
    },
    "evidence.pulse": {"Pulse": "protocol.heartbeat:Heartbeat"},
    "finding": {"Omission": "evidence.job:NotExamined"},
}
_FILE_COMMANDS = ("mkdir", "rm", "rmdir", "cp", "mv", "touch", "ln", "chmod", "tee")
_CRASH_FLAGS: dict[str, Cause] = {
    "after_replay": "replay",
    "wanted_launcher": "world-size",
    "doubtful": "shortening",
}


def _look_up(module: str, name: str) -> Any:
    place = _MOVED_NAMES.get(module, {}).get(name)
    if place is None and module in _MOVED_MODULES:
        if name == "__all__":
            moved = importlib.import_module(f"ddpdoctor.{_MOVED_MODULES[module]}")
            return [n for n in (*vars(moved), *_MOVED_NAMES.get(module, ())) if n[0] != "_"]
        if not name.startswith("__"):
            place = f"{_MOVED_MODULES[module]}:{name}"
    if place is None:
        raise AttributeError(f"module 'ddpdoctor.{module}' has no attribute {name!r}")
    home, _, new_name = place.partition(":")
    found = getattr(importlib.import_module(f"ddpdoctor.{home}"), new_name)
    if new_name == "RunFolder":  # not in `install`, since its module imports this package
        found.pulse = found.heartbeat
    if new_name == "Plan":
        found.landlock = False
    return found


def install_in(full_name: str) -> None:
    """Let a module answer to the names that it used to have."""
    module: Any = sys.modules[full_name]
    module.__getattr__ = functools.partial(_look_up, full_name.partition(".")[2])


def _renamed(new_name: str) -> property:
    return property(
        lambda self: getattr(self, new_name), lambda self, value: setattr(self, new_name, value)
    )


def _set_ours(failure: Failure, text: str) -> None:
    failure.attribution = Attribution("probe", "guessed", text) if text else None


def _suspecting(cause: Cause) -> property:
    def set_flag(crash: Crash, is_suspected: bool) -> None:
        others = [suspect for suspect in crash.suspects if suspect != cause]
        crash.suspects = [*others, cause] if is_suspected else others

    return property(lambda crash: cause in crash.suspects, set_flag)


def _add_fields(
    cls: Any,
    fields: dict[str, property],
    order: str = "",
    is_old_call: Callable[[tuple[Any, ...]], bool] = lambda args: False,
) -> None:
    """The constructor takes them too: by name, or by position in the `order` that it once had."""
    construct = cls.__init__

    @functools.wraps(construct)
    def construct_with_old_fields(self: Any, /, *args: Any, **kwargs: Any) -> None:
        if is_old_call(args):
            args, kwargs = (), {**dict(zip(order.split(), args)), **kwargs}
        old = {name: kwargs.pop(name) for name in fields if name in kwargs}
        construct(self, *args, **kwargs)
        for name, value in old.items():
            setattr(self, name, value)

    for name, member in {**fields, "__init__": construct_with_old_fields}.items():
        setattr(cls, name, member)


def install() -> None:
    for old in _MOVED_MODULES:
        module = sys.modules[f"ddpdoctor.{old}"] = ModuleType(f"ddpdoctor.{old}")
        setattr(sys.modules["ddpdoctor.evidence"], old.partition(".")[2], module)
    for old in {*_MOVED_MODULES, *_MOVED_NAMES} - {"finding"}:
        install_in(f"ddpdoctor.{old}")
    _add_fields(Trial, {"own": _renamed("as_configured")})
    _add_fields(
        Failure,
        {"ours": property(lambda f: f.attribution.text if f.attribution else "", _set_ours)},
        "type message frames ours simulated",
        lambda args: len(args) > 3 and isinstance(args[3], str),
    )
    _add_fields(
        Crash,
        {flag: _suspecting(cause) for flag, cause in _CRASH_FLAGS.items()},
        "kind failure main after_replay wanted_launcher doubtful source culprits",
        lambda args: len(args) > 3 and isinstance(args[3], bool),
    )
    for cls, name, member in (
        (Divergence, "is_ours", _renamed("comes_from_shortening")),
        (TrialEnded, "note_death", lambda self, failure, last: last.describe_death(self, failure)),
    ):
        setattr(cls, name, member)
