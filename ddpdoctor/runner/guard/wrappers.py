"""Take the command out of `srun ...` and `uv run ...`, which must not run themselves."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import PurePath

_STARTS_A_JOB = re.compile(
    r"python[\d.]*|bash|sh|torchrun|accelerate|deepspeed|uv|conda|pixi|poetry|.+\.sh"
)
# Those that take no value, or carry it along.
_SRUN_WHOLE_OPTION = re.compile(
    r"-[EHkKlOQsuvXZ]|-\w.+|--(.+=.*|label|unbuffered|exclusive|exact|over\w+|pty|verbose|quiet"
    r"|kill-on-bad-exit|no-.+|preserve-env|contiguous|spread-job|use-min-nodes|resv-ports|)"
)
_CONTAINERS = ("singularity", "apptainer", "enroot", "shifter", "ch-run", "docker", "podman")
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


def from_srun(arguments: list[str]) -> Unwrapped | None:
    words = arguments
    while words and words[0].startswith("-"):
        option, *words = words
        has_value = words and not _SRUN_WHOLE_OPTION.fullmatch(option)
        words = words[1:] if has_value and not _starts_a_job(words[0]) else words
    if words and os.path.basename(words[0]) in _CONTAINERS:  # we are taken to be inside it
        words = next((words[n:] for n, word in enumerate(words) if _starts_a_job(word)), words)
    return Unwrapped(words, "srun (its command was run here)") if words else None


def _starts_a_job(word: str) -> bool:
    return not word.startswith("-") and bool(_STARTS_A_JOB.fullmatch(os.path.basename(word)))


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
