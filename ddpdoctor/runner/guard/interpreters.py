"""Get the probe into every Python that the job starts, and recognise one that it missed."""

from __future__ import annotations

import contextlib
import mmap
import os
import re
from pathlib import Path

from ...protocol.plan import FOLDER_VARIABLE, RunFolder

PYTHON = re.compile(r"(python|pypy)[\d.]*[a-z]?")
# Importing one of these is where a Python that has no probe is stopped.
FRAMEWORKS = ("/torch/__init__.py", "/paddle/__init__.py")
_OTHER_INTERPRETER = re.compile(r"(ba|da|z|k)?sh|perl|busybox|ld-linux.*\.so[.\d]*")
_OPTIONS = re.compile(r"-([^-cmWX]*)(([cmWX])(.*))?", re.S)


def split_options(arguments: list[str]) -> tuple[list[str], list[str]]:
    """Python's own options, one by one, and what follows them: a script, `-m NAME` or `-c CODE`."""
    options: list[str] = []
    while arguments and arguments[0] != "-" and (found := _OPTIONS.fullmatch(arguments[0])):
        options += [f"-{letter}" for letter in found[1]]
        arguments = [*filter(None, [found[4]]), *arguments[1:]]
        if found[3] in ("c", "m"):
            return options, [f"-{found[3]}", *arguments]
        if found[3]:
            options, arguments = [*options, f"-{found[3]}", *arguments[:1]], arguments[1:]
    return options, arguments


def what_it_runs(name: str, arguments: list[str]) -> tuple[str, list[str]] | None:
    """The program behind an interpreter, as in `python -m pip` or `bash /opt/bin/sbatch`."""
    if PYTHON.fullmatch(name):
        words = split_options(arguments)[1]
        words = words[1:] if words[:1] == ["-m"] else words
    elif _OTHER_INTERPRETER.fullmatch(name):
        first = next((n for n, word in enumerate(arguments) if not word.startswith("-")), 0)
        words = [] if any("c" in option for option in arguments[:first]) else arguments[first:]
    else:
        return None
    return (os.path.basename(words[0]), words[1:]) if words else None


def without_isolation(
    arguments: list[str], environment: dict[str, str]
) -> tuple[list[str], dict[str, str]]:
    """-I, -E and -S would keep the probe out. The first two are imitated."""
    options, rest = split_options(arguments)
    isolating = {"-I", "-E", "-S"}.intersection(options)
    if not isolating:
        return arguments, environment
    options = [option for option in options if option not in isolating]
    if isolating != {"-S"}:
        environment = {k: v for k, v in environment.items() if not k.startswith("PYTHON")}
    if "-I" in isolating:
        options, environment = ["-s", *options], {**environment, "PYTHONSAFEPATH": "1"}
    return [*options, *rest], environment


def with_probe(environment: dict[str, str], folder: RunFolder) -> dict[str, str]:
    path = environment.get("PYTHONPATH", "")
    if path.partition(os.pathsep)[0] != folder.boot:
        path = os.pathsep.join(filter(None, [folder.boot, path]))
    # Bytecode would only fill the layer, and be written again in each attempt.
    ours = {"PYTHONPATH": path, FOLDER_VARIABLE: folder.root, "PYTHONDONTWRITEBYTECODE": "1"}
    return {**environment, **ours}


def is_python(pid: int) -> bool:
    """Under any name, and also where it is embedded in another program."""
    with contextlib.suppress(OSError, ValueError), open(f"/proc/{pid}/exe", "rb") as program:
        if b"/libpython" in Path(f"/proc/{pid}/maps").read_bytes():
            return True
        with mmap.mmap(program.fileno(), 0, access=mmap.ACCESS_READ) as content:
            return content.find(b"\0Py_Initialize\0") >= 0
    return False
