"""Read the command lines of the launchers whose place we take."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass, field

from ..core.registry import Registry

# Options that take no value in any launcher. One that is no known switch is taken to have one.
_COMMON_SWITCHES = r"module|m|use_\w+|no_\w+|debug|quiet|q"


class BadLine(Exception):
    pass


@dataclass
class Line:
    script: str
    arguments: list[str]
    options: dict[str, str]
    per_node: int | None = None
    nodes: int = 1
    port: int | None = None
    # What it puts before the script's arguments, with {} for the local rank.
    rank_argument: str = ""
    variables: dict[str, str] = field(default_factory=dict)
    # Something that the real launcher would set up, and we do not.
    left_out: str = ""

    @property
    def is_module(self) -> bool:
        return "module" in self.options or "m" in self.options


@dataclass(frozen=True)
class Launcher:
    # Its programs and modules. A name of two words is a program and its subcommand.
    names: tuple[str, ...]
    # Fills in a line from its options. It also gets the name that was used.
    read: Callable[[Line, str], None]
    # A pattern for its further options that take no value.
    switches: str = ""


LAUNCHERS: Registry[Launcher] = Registry()


def _find(name: str, words: list[str]) -> tuple[Launcher, list[str]] | None:
    for launcher in LAUNCHERS:
        if name in launcher.names:
            return launcher, words
        if words and f"{name} {words[0]}" in launcher.names:
            return launcher, words[1:]
    return None


def is_launcher(name: str, words: list[str]) -> bool:
    return _find(name, words) is not None


def parse(name: str, words: list[str]) -> Line:
    found = _find(name, words)
    if found is None:
        raise BadLine("it is not a launcher")
    launcher, words = found
    line = _split(words, f"{_COMMON_SWITCHES}|{launcher.switches}")
    line.nodes = number(line.options, "nnodes", "num_nodes") or 1
    line.port = number(line.options, "master_port")
    launcher.read(line, name)
    return line


def _split(words: list[str], switches: str) -> Line:
    options, rest = {}, list(words)
    while rest and rest[0].startswith("-"):
        option, has_value, value = rest.pop(0).lstrip("-").partition("=")
        option = option.replace("-", "_")
        if not has_value and not re.fullmatch(switches, option) and option:
            if not rest:
                raise BadLine(f"--{option} needs a value")
            value = rest.pop(0)
        options[option] = value
    if not rest:
        raise BadLine("it names no script")
    return Line(rest[0], rest[1:], options)


def number(options: dict[str, str], *names: str) -> int | None:
    """The value of the first of these options that is given. Of a range such as 2:4, the most."""
    texts = (options[name].rpartition(":")[2] for name in names if name in options)
    return next((int(text) for text in texts if text.isdigit() and int(text)), None)


def listed(options: dict[str, str], *names: str) -> int | None:
    """How many items an option such as `--gpus 0,1` has."""
    return next((options[name].count(",") + 1 for name in names if name in options), None)
