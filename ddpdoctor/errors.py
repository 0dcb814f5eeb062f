"""Errors that end a command before there is a report."""

import difflib
from collections.abc import Sequence


class WrongUse(Exception):
    """The command cannot be carried out as given. Exit status 2."""

    def __init__(self, message: str, hint: str = "") -> None:
        super().__init__(message)
        self.hint = hint


def suggestion(name: str, known: Sequence[str]) -> str:
    close = difflib.get_close_matches(name, known, n=1)
    return f"Did you mean {close[0]}?" if close else f"There are: {', '.join(sorted(known))}"
