"""The everyday forms of mkdir, rm, cp and their kin, carried out in the scratch layer."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import sys
from collections.abc import Callable

from ..core.process import process
from . import files
from .layer import is_within

_LONG_FLAGS = {"--parents": "p", "--recursive": "r", "--force": "f", "--verbose": "v"}


def run(name: str, arguments: list[str]) -> int | None:
    """The exit status; None where the real program has to do it."""
    known_flags, tool = _TOOLS[name]
    flags, operands = "", []
    for position, word in enumerate(arguments):
        if word == "--":
            operands += arguments[position + 1 :]
            break
        if word.startswith("-") and word != "-":
            flags += _LONG_FLAGS.get(word, word[1:])
        else:
            operands.append(word)
    if not operands or set(flags) - set(known_flags + "v"):
        return None
    try:
        tool(flags.replace("R", "r"), operands)
    except OSError as error:
        print(f"{name}: {error}", file=sys.stderr)
        return 1
    return 0


def may_change_a_cache(name: str, arguments: list[str]) -> bool:
    """Landlock leaves the download caches open, so it would not stop the real program there."""
    paths = [word.partition("=")[2] if word.startswith("-") else word for word in arguments]
    paths = [files.resolved(path) for path in paths if path]
    if name == "cp" and not any(re.match("-[a-zA-Z]*t|--t", word) for word in arguments):
        paths = paths[-1:]  # the others are only read
    return name != "mkdir" and any(
        is_within(path, cache) or is_within(cache, path)
        for path in paths
        for cache in process.plan.caches
    )


def _mkdir(flags: str, folders: list[str]) -> None:
    for folder in folders:
        os.makedirs(folder, exist_ok=True) if "p" in flags else os.mkdir(folder)


def _rm(flags: str, paths: list[str]) -> None:
    for path in paths:
        if "r" in flags and os.path.isdir(path) and not os.path.islink(path):
            shutil.rmtree(path)
        elif "f" not in flags or os.path.lexists(path):
            os.unlink(path)


def _rmdir(flags: str, folders: list[str]) -> None:
    for folder in folders:
        os.rmdir(folder)


def _pairs(operands: list[str]) -> list[tuple[str, str]]:
    *sources, target = operands if len(operands) > 1 else [*operands, "."]
    if not os.path.isdir(target):
        return [(source, target) for source in sources]
    return [(s, os.path.join(target, os.path.basename(s.rstrip("/")))) for s in sources]


def _cp(flags: str, operands: list[str]) -> None:
    for source, target in _pairs(operands):
        if os.path.isdir(source) and ("r" in flags or "a" in flags):
            inside = files.resolved(target)

            def skip_copy(folder: str, names: list[str], inside: str = inside) -> list[str]:
                return [n for n in names if files.resolved(os.path.join(folder, n)) == inside]

            shutil.copytree(source, target, symlinks=True, ignore=skip_copy, dirs_exist_ok=True)
        else:
            shutil.copy(source, target)


def _mv(flags: str, operands: list[str]) -> None:
    for source, target in _pairs(operands):
        os.rename(source, target)


def _touch(flags: str, paths: list[str]) -> None:
    for path in paths:
        os.utime(path) if os.path.exists(path) else open(path, "ab").close()


def _ln(flags: str, operands: list[str]) -> None:
    replaces_link = "n" in flags and os.path.islink(operands[-1])
    for source, target in [(operands[0], operands[-1])] if replaces_link else _pairs(operands):
        if "f" in flags and os.path.lexists(target):
            os.unlink(target)
        (os.symlink if "s" in flags else os.link)(source, target)


def _chmod(flags: str, operands: list[str]) -> None:
    # Of all permissions, only the right to execute can matter to the rest of the run.
    mode, *paths = operands
    for path in paths:
        if "+" in mode and "x" in mode:
            os.chmod(path, os.stat(path).st_mode | 0o111)
        elif mode.isdigit():
            os.chmod(path, int(mode, 8))


def _tee(flags: str, paths: list[str]) -> None:
    with contextlib.ExitStack() as stack:
        mode = "ab" if "a" in flags else "wb"
        copies = [stack.enter_context(open(path, mode, buffering=0)) for path in paths]
        while block := os.read(0, 65536):
            os.write(1, block)
            for copy in copies:
                copy.write(block)


_TOOLS: dict[str, tuple[str, Callable[[str, list[str]], None]]] = {
    "mkdir": ("p", _mkdir),
    "rm": ("rRf", _rm),
    "rmdir": ("", _rmdir),
    "cp": ("rRfapu", _cp),
    "mv": ("f", _mv),
    "touch": ("", _touch),
    "ln": ("sfn", _ln),
    # Landlock does not cover permissions, so no form of chmod may reach the real program.
    "chmod": ("Rfcrwxst-", _chmod),
    "tee": ("ai", _tee),
}
