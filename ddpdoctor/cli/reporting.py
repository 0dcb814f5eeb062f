"""The options that say what counts as a failure and where the report goes."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from .. import diagnosis
from ..errors import WrongUse, suggestion
from ..evidence.view import Evidence
from ..finding import Check, Report
from ..report import bad_list, html, json_report, markdown, sarif, terminal
from . import configuration, output

# Each format's renderer, and a pattern for how only our own files begin, less their white space.
_FORMATS: dict[str, tuple[Callable[[Report], bytes], bytes]] = {
    "json": (json_report.render, rb'{"schema":\d+,"version":"[^"]*","command":"[^"]*","target":'),
    "sarif": (sarif.render, rb'{"\$schema":"[^"]*sarif.{0,100}"driver":{"name":"ddpdoctor"'),
    "markdown": (markdown.render, rb"##ddpdoctor[a-z+-]+:(pass|fail|incomplete|interrupted)"),
    "html": (html.render, rb"<!doctypehtml>.{0,400}<title>ddpdoctor:"),
    "bad_list": (bad_list.render, rb"indexloadercheckseverityfiles"),
}
_BEGINNINGS = {
    **{name: beginning for name, (_, beginning) in _FORMATS.items()},
    "evidence": rb'{"evidence_format":',
}


@dataclass
class Reporting:
    json: str | None = None
    bad_list: str | None = None
    sarif: str | None = None
    markdown: str | None = None
    html: str | None = None
    evidence: str | None = None
    fail_on: str | None = None
    ignore: Sequence[str] | None = None
    require_complete: bool = False
    notes: bool = False
    # What `[tool.ddpdoctor]` says, once `prepare` has read it.
    _configured: diagnosis.Policy = field(default_factory=diagnosis.Policy)

    @classmethod
    def take_from(cls, parameters: dict[str, Any]) -> Reporting:
        names = [option.name for option in fields(cls) if option.name in parameters]
        return cls(**{name: parameters.pop(name) for name in names})

    def _wanted(self) -> dict[str, str]:
        paths = {option: getattr(self, option) for option in _BEGINNINGS}
        return {option: path for option, path in paths.items() if path is not None}

    def paths(self) -> list[str]:
        return [os.path.abspath(name) for name in self._wanted().values()]

    def prepare(self, checks: list[Check]) -> diagnosis.Policy:
        """Refuse what is wrong now, not after the run."""
        for option, name in self._wanted().items():
            output.check_destination(f"--{option.replace('_', '-')}", name, _BEGINNINGS[option])
        if len(set(self.paths())) < len(self.paths()):
            raise WrongUse("two reports would go to the same place")
        names, saved = [check.name for check in checks], configuration.load()
        for where, ignored in (("--ignore", self._ignored()), (saved.path, saved.ignore)):
            for name in (name for name in ignored if name not in names):
                raise WrongUse(
                    f"{where}: there is no check called {name!r}", suggestion(name, names)
                )
        self._configured = diagnosis.Policy(
            "warning" if saved.fail_on == "warning" else "error",
            frozenset(saved.ignore),
            saved.require_complete,
        )
        return self.policy_over(self._configured)

    def _ignored(self) -> list[str]:
        return [name.strip() for entry in self.ignore or () for name in entry.split(",")]

    def policy_over(self, configured: diagnosis.Policy) -> diagnosis.Policy:
        return diagnosis.Policy(
            "warning" if (self.fail_on or configured.fail_on) == "warning" else "error",
            configured.ignore.union(self._ignored()),
            self.require_complete or configured.require_complete,
        )

    def save_evidence(
        self,
        evidence: Evidence,
        checks: list[Check],
        shard: list[int] | None = None,
        arguments: Sequence[str] = (),
    ) -> None:
        """Call it before the diagnosis, so that the file is there even if that fails."""
        if self.evidence is not None:
            from ..evidence_file import dump  # not needed for --help

            output.save(self.evidence, dump(evidence, checks, self._configured, shard, arguments))

    def takes_stdout(self) -> bool:
        return output.STDOUT in self._wanted().values()

    def deliver(self, report: Report, to_stderr: bool = False) -> int:
        try:
            for option, name in self._wanted().items():
                if option in _FORMATS:
                    output.save(name, _FORMATS[option][0](report))
        finally:
            if not self.takes_stdout():
                terminal.render(report, output.console(to_stderr), self.notes)
        return report.exit_status
