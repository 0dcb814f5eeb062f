"""Where reports and error messages go."""

from __future__ import annotations

import contextlib
import io
import os
import re
import sys
from pathlib import Path
from typing import IO, Any

from rich.console import Console
from rich.text import Text

from ..errors import WrongUse
from ..report.text import harmless
from ..writing import write_atomically

STDOUT = "-"


def _discard(stream: IO[Any]) -> None:
    """Nobody reads it any more, as after `| head`. The run and its exit status go on regardless."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


class _Console(Console):
    def on_broken_pipe(self) -> None:
        _discard(self.file)


def open_streams() -> None:
    """One that was closed before we started must not be taken by the next file that is opened."""
    for name in ("stdin", "stdout", "stderr"):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, "r+"))  # noqa: SIM115


def console(stderr: bool = False) -> Console:
    stream = sys.stderr if stderr else sys.stdout
    if isinstance(stream, io.TextIOWrapper):
        stream.reconfigure(errors="backslashreplace")
    is_plain = bool(os.environ.get("NO_COLOR"))
    return _Console(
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
    try:
        with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
            start = b"".join(file.read(2000).split())
            if start and not re.match(beginning, start):
                hint = f"{option} takes the path to write to, before the target. Name a new file"
                raise WrongUse(f"{option} would overwrite {name}, which is not a report", hint)
    except OSError as error:
        raise WrongUse(f"{option} {name} cannot be read: {error.strerror}") from error


def save(name: str, content: bytes) -> None:
    if name == STDOUT:
        try:
            sys.stdout.buffer.write(content)
            sys.stdout.flush()
        except BrokenPipeError:
            _discard(sys.stdout)
        return
    if Path(name).exists() and not Path(name).is_file():
        with contextlib.suppress(BrokenPipeError):
            Path(name).write_bytes(content)
        return
    write_atomically(Path(name), content)
