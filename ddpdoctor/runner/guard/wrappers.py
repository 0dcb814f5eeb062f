"""Take the command out of `srun`, `mpirun` and `uv run`, which must not run themselves."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import PurePath

from ...protocol.seat import TASK_LAUNCHER

TASK_LAUNCHERS = ("srun", "mpirun", "mpiexec")
_UV_WITH_VALUE = re.compile(
    r"-[pwfiPC]|--(with(-editable|-requirements)?|python(-platform|-preference)?|project|directory"
    r"|(no-)?extra|(no-|only-)?group|package|env-file|(default-)?index(-url|-strategy)?|color"
    r"|extra-index-url|find-links|config-(file|setting)|cache-dir|link-mode|exclude-newer"
    r"|resolution|prerelease|(upgrade|reinstall|refresh|no-build-isolation)-package)"
)


@dataclass
class Unwrapped:
    words: list[str]
    # For the report: what was left out.
    remark: str
    folder: str = "."
    variables: dict[str, str] = field(default_factory=dict)
    # Files of further variables.
    sourced: list[str] = field(default_factory=list)


def as_tasks(name: str, arguments: list[str], python: str) -> Unwrapped:
    """The probe takes the place of srun and mpirun."""
    return Unwrapped(
        [python, "-m", TASK_LAUNCHER, name, *arguments], f"{name} (its command was run here)"
    )


def from_uv(
    arguments: list[str], folder: str, environment: dict[str, str], exists: Callable[[str], bool]
) -> Unwrapped | None:
    """In the project's environment if it has been made, and else with the job's Python."""
    options: dict[str, str] = {}
    words = _after_options(arguments, options)
    if words[:1] != ["run"] or not (words := _after_options(words[1:], options)):
        return None
    if {"-m", "--module"} & options.keys():
        words = ["python", "-m", *words]
    elif words[0].endswith(".py") or {"-s", "--script"} & options.keys():
        words = ["python", *words]
    found = Unwrapped(words, "uv run (its command was run, and nothing was installed)")
    found.folder = os.path.join(folder, options.get("--directory", "."))
    found.sourced = list(filter(None, [options.get("--env-file")]))
    start = PurePath(os.path.normpath(os.path.join(found.folder, options.get("--project", "."))))
    name = environment.get("UV_PROJECT_ENVIRONMENT", ".venv")
    places = [] if "--active" in options else [str(p / name) for p in (start, *start.parents)]
    if venv := next((place for place in places if exists(f"{place}/bin/python")), None):
        path = os.pathsep.join([f"{venv}/bin", environment.get("PATH", os.defpath)])
        found.variables = {"VIRTUAL_ENV": venv, "PATH": path}
    return found


def _after_options(words: list[str], options: dict[str, str]) -> list[str]:
    while words and words[0].startswith("-"):
        option, *words = words
        if option == "--":
            break
        name, has_value, options[option.partition("=")[0]] = option.partition("=")
        if words and not has_value and _UV_WITH_VALUE.fullmatch(name):
            options[name], *words = words
    return words
