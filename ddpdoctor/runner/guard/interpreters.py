"""Get the probe into every Python that the job starts, and recognise one that it missed."""

from __future__ import annotations

import contextlib
import functools
import mmap
import os
import re
from pathlib import Path

from ...protocol.plan import FOLDER_VARIABLE, RunFolder

PYTHON = re.compile(r"(python|pypy)[\d.]*[a-z]?")
# Importing one of these is where a Python that has no probe is stopped.
FRAMEWORKS = ("/torch/__init__.py", "/paddle/__init__.py")
_OTHER_INTERPRETER = re.compile(r"(ba|da|z|k)?sh|perl|busybox|ld-linux.*\.so[.\d]*")
_PYTHONS_ENTRIES = (b"\0Py_Initialize", b"\0Py_BytesMain\0", b"\0Py_Main\0")
# The names that a program shares with libraries are at the start of its file.
_SYMBOLS_END = 4 << 20
_HIDDEN = "DDPDOCTOR_HIDDEN_"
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
        words = arguments
        while words and words[0].startswith(("-", "+")):
            if re.fullmatch(r"-\w*c\w*", words[0]):
                return None
            words = words[2 if re.fullmatch(r"[-+]\w*[oO]", words[0]) else 1 :]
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
        environment = {_HIDDEN * k.startswith("PYTHON") + k: v for k, v in environment.items()}
    if "-I" in isolating:
        options, environment = ["-s", *options], {**environment, "PYTHONSAFEPATH": _HIDDEN}
    return [*options, *rest], environment


def as_the_job_set_it(environment: dict[str, str], folder: RunFolder) -> dict[str, str]:
    """Without what was changed for the Python that now starts another program."""
    restored = {k: v for k, v in environment.items() if _HIDDEN not in (k[: len(_HIDDEN)], v)}
    if folder.boot in (path := restored.get("PYTHONPATH", "").split(os.pathsep)):
        path.remove(folder.boot)
        restored["PYTHONPATH"] = os.pathsep.join(path)
        if not path:
            del restored["PYTHONPATH"]
    hidden = {k.removeprefix(_HIDDEN): v for k, v in environment.items() if k.startswith(_HIDDEN)}
    return {**hidden, **restored}


def with_probe(environment: dict[str, str], folder: RunFolder) -> dict[str, str]:
    path = os.pathsep.join(filter(None, [folder.boot, environment.get("PYTHONPATH")]))
    # Bytecode would only fill the layer, and be written again in each attempt.
    ours = {"PYTHONPATH": path, FOLDER_VARIABLE: folder.root, "PYTHONDONTWRITEBYTECODE": "1"}
    return {**environment, **ours}


@functools.cache
def is_python_program(real: str) -> bool:
    """Under any name, and also where it is embedded in another program."""
    with (
        contextlib.suppress(OSError, ValueError),
        open(real, "rb") as program,
        mmap.mmap(program.fileno(), 0, access=mmap.ACCESS_READ) as content,
    ):
        return any(content.find(symbol, 0, _SYMBOLS_END) >= 0 for symbol in _PYTHONS_ENTRIES)
    return False


def is_python(pid: int) -> bool:
    has_loaded_it = b"/libpython" in Path(f"/proc/{pid}/maps").read_bytes()
    return has_loaded_it or is_python_program(os.readlink(f"/proc/{pid}/exe"))
