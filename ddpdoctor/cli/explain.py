"""`ddpdoctor explain`: print a check's page, or read a log."""

from __future__ import annotations

import contextlib
import io
import os
import re
import sys
import zlib
from typing import cast

from rich.markdown import Markdown

from .. import diagnosis
from ..errors import WrongUse, suggestion
from ..explain import answer, pages, reading
from ..explain.causes import LogReader
from . import output
from .reporting import Reporting


def run(subject: str, reporting: Reporting) -> int:
    checks = diagnosis.load_checks()
    by_name = {check.name: check for check in checks}
    if subject in by_name:
        console = output.console()
        page = pages.page(by_name[subject])
        console.print(Markdown(page), width=80) if console.is_terminal else sys.stdout.write(page)
        return 0
    if subject != "-" and not os.path.exists(subject):
        hint = suggestion(subject, list(by_name)) if re.fullmatch(r"[\w-]+", subject) else ""
        raise WrongUse(f"{subject} is neither a check nor a file", hint)
    reporting.prepare(checks)
    reader = LogReader(checks)
    try:
        with (
            contextlib.nullcontext(sys.stdin.buffer)
            if subject == "-"
            else open(subject, "rb") as log,
            contextlib.suppress(EOFError),  # a compressed log that is still being written
        ):
            reader.read(reading.blocks(cast(io.BufferedReader, log)))
    except (OSError, zlib.error) as error:
        raise WrongUse(
            f"cannot read {subject}: {getattr(error, 'strerror', None) or error}"
        ) from error
    return reporting.deliver(answer.report(reader, checks, "stdin" if subject == "-" else subject))
