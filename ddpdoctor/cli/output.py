"""Where reports and error messages go."""

from __future__ import annotations

import io
import os
import sys
from pathlib import Path

from rich.console import Console
from rich.text import Text

from ..errors import WrongUse
from ..paths import write_atomically
from ..report.text import harmless

STDOUT = "-"


def console(stderr: bool = False) -> Console:
    stream = sys.stderr if stderr else sys.stdout
    if isinstance(stream, io.TextIOWrapper):
        stream.reconfigure(errors="backslashreplace")
    is_plain = bool(os.environ.get("NO_COLOR"))
    return Console(
        stderr=stderr,
        color_system=None if is_plain else "auto",
        force_terminal=False if is_plain and not stream.isatty() else None,
        highlight=False,
        markup=False,
        emoji=False,
    )


def complain(message: str, hint: str = "") -> None:
    errors = console(stderr=True)
    errors.print(Text.assemble(("error: ", "bold red"), harmless(message)), soft_wrap=True)
    if hint:
        errors.print(Text(f"  {harmless(hint)}"), soft_wrap=True)


def check_destination(option: str, name: str, beginning: bytes) -> None:
    """Refuse before the run, not after it; and replace no file but an earlier one of its kind."""
    path = Path(name)
    if name == STDOUT or (path.exists() and not path.is_file() and not path.is_dir()):
        return
    if path.is_dir():
        raise WrongUse(f"{option} {name} is a folder", "Name a file")
    folder = path.resolve().parent
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        problem = "cannot be written" if folder.is_dir() else "does not exist"
        raise WrongUse(f"{option} {name}: the folder {folder} {problem}")
    if path.is_file():
        with path.open("rb") as file:
            if b"".join(file.read(200).split())[: len(beginning)] not in (b"", beginning):
                hint = f"{option} takes the path to write to, before the target. Name a new file"
                raise WrongUse(f"{option} would overwrite {name}, which is not a report", hint)


def save(name: str, content: bytes) -> None:
    if name == STDOUT:
        sys.stdout.buffer.write(content)
        sys.stdout.flush()
        return
    if Path(name).exists() and not Path(name).is_file():
        Path(name).write_bytes(content)
        return
    write_atomically(Path(name), content)
