"""The options that say what counts as a failure and where the report goes."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import Any

from .. import diagnosis
from ..errors import WrongUse, suggestion
from ..finding import Check, Report
from ..report import bad_list, html, json_report, markdown, sarif, terminal
from . import configuration, output

# Each format's renderer, and how its files begin once white space is taken out.
_FORMATS: dict[str, tuple[Callable[[Report], bytes], bytes]] = {
    "json": (json_report.render, b'{"schema":'),
    "sarif": (sarif.render, b'{"$schema":"https://json.schemastore.org/sarif'),
    "markdown": (markdown.render, b"##ddpdoctor"),
    "html": (
        html.render,
        b'<!doctypehtml><htmllang="en"><head><metacharset="utf-8"><metahttp-equiv',
    ),
    "bad_list": (bad_list.render, b"indexloader"),
}


@dataclass
class Reporting:
    json: str | None = None
    bad_list: str | None = None
    sarif: str | None = None
    markdown: str | None = None
    html: str | None = None
    fail_on: str | None = None
    ignore: Sequence[str] | None = None
    require_complete: bool = False

    @classmethod
    def take_from(cls, parameters: dict[str, Any]) -> Reporting:
        names = [field.name for field in fields(cls) if field.name in parameters]
        return cls(**{name: parameters.pop(name) for name in names})

    def _wanted(self) -> dict[str, str]:
        return {name: getattr(self, name) for name in _FORMATS if getattr(self, name) is not None}

    def paths(self) -> list[str]:
        return [os.path.abspath(name) for name in self._wanted().values()]

    def prepare(self, checks: list[Check]) -> diagnosis.Policy:
        """Refuse what is wrong now, not after the run."""
        for option, name in self._wanted().items():
            output.check_destination(f"--{option.replace('_', '-')}", name, _FORMATS[option][1])
        if len(set(self.paths())) < len(self.paths()):
            raise WrongUse("two reports would go to the same place")
        names, saved = [check.name for check in checks], configuration.load()
        given = [name.strip() for entry in self.ignore or () for name in entry.split(",")]
        for where, ignored in (("--ignore", given), (saved.path, saved.ignore)):
            for name in (name for name in ignored if name not in names):
                raise WrongUse(
                    f"{where}: there is no check called {name!r}", suggestion(name, names)
                )
        return diagnosis.Policy(
            "warning" if (self.fail_on or saved.fail_on) == "warning" else "error",
            frozenset([*given, *saved.ignore]),
            self.require_complete or saved.require_complete,
        )

    def takes_stdout(self) -> bool:
        return output.STDOUT in self._wanted().values()

    def deliver(self, report: Report, to_stderr: bool = False) -> int:
        try:
            for option, name in self._wanted().items():
                output.save(name, _FORMATS[option][0](report))
        finally:
            if not self.takes_stdout():
                terminal.render(report, output.console(to_stderr))
        return report.exit_status
