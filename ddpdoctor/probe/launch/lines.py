"""Read the command lines of the launchers whose place we take."""

from __future__ import annotations

import argparse
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NoReturn

from ...protocol.seat import Seat
from ..core.registry import Registry
from .world import World

# Options that take no value in any launcher. One that is no known switch is taken to have one.
_COMMON_SWITCHES = r"module|m|use_\w+|no_\w+|debug|quiet|q"


class BadLine(Exception):
    pass


@dataclass
class Line:
    script: str
    arguments: list[str]
    options: dict[str, str]
    # These are the fields of its `World`.
    per_node: int | None = None
    nodes: int = 1
    total: int = 0
    devices_per_node: int = 0
    devices_per_rank: int = 0
    port: int | None = None
    # What it puts before the script's arguments, with {} for the local rank.
    rank_argument: str = ""
    variables: dict[str, str] = field(default_factory=dict)
    folder: str | None = None
    # For a launcher of any command, as srun is: the variables that tell a task its place.
    task_variables: Callable[[Seat], dict[str, object]] | None = None

    @property
    def is_module(self) -> bool:
        return "module" in self.options or "m" in self.options

    @property
    def world(self) -> World:
        devices = (self.devices_per_node, self.devices_per_rank)
        return World(self.nodes, self.per_node or 0, self.total, *devices)


@dataclass(frozen=True)
class Launcher:
    # Its programs and modules. A name of two words is a program and its subcommand.
    names: tuple[str, ...]
    # Gets the name that was used, and the words after it.
    read: Callable[[str, list[str]], Line]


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
    return found[0].read(name, found[1])


def split(words: list[str], switches: str = "") -> Line:
    """Without the launcher's parser. `switches` matches its further options that take no value."""
    options, rest = {}, list(words)
    while rest and rest[0].startswith("-"):
        option, has_value, value = rest.pop(0).lstrip("-").partition("=")
        option = option.replace("-", "_")
        if not has_value and not re.fullmatch(f"{_COMMON_SWITCHES}|{switches}", option) and option:
            if not rest:
                raise BadLine(f"--{option} needs a value")
            value = rest.pop(0)
        options[option] = value
    if not rest:
        raise BadLine("it names no script")
    return Line(rest[0], rest[1:], options)


def parsed(parser: Any, words: list[str]) -> argparse.Namespace:
    """By the launcher's own parser."""

    def refuse(message: str) -> NoReturn:
        raise BadLine(message)

    # Some versions of argparse find `--nproc` ambiguous between two spellings of one option.
    def candidates(word: str) -> list[Any]:
        return list({id(match[0]): match for match in matches(word)}.values())

    matches = parser._get_option_tuples
    parser.error, parser._get_option_tuples = refuse, candidates
    found: argparse.Namespace = parser.parse_args(words)
    return found


def options_in(found: argparse.Namespace) -> dict[str, str]:
    """As `split` gives them: a switch that is off is not there."""
    given = vars(found).items()
    return {name: str(value) for name, value in given if value is not None and value is not False}


def number(options: dict[str, str], *names: str) -> int | None:
    """The value of the first of these options that is given. Of a range such as 2:4, the most."""
    texts = (options[name].rpartition(":")[2] for name in names if name in options)
    return next((int(text) for text in texts if text.isdigit() and int(text)), None)


def listed(options: dict[str, str], *names: str) -> int | None:
    """How many items an option such as `--gpus 0,1` has."""
    return next((options[name].count(",") + 1 for name in names if name in options), None)


def read(path: str) -> list[str]:
    try:
        with open(path, encoding="utf-8-sig", errors="replace") as file:
            return file.read().splitlines()
    except OSError as error:
        raise BadLine(f"cannot read {path}: {error.strerror}") from error


def slots(entries: list[str]) -> dict[str, int]:
    """For each host, from entries such as `name slots=8`, `name:8`, or its name once for each."""
    found: Counter[str] = Counter()
    for entry in entries:
        if host := re.match(r"\s*([^\s:#]+)(?:(?::|[^#]*?\sslots\s*=\s*)(\d+))?", entry):
            found[host[1]] += int(host[2] or 1)
    return dict(found)
