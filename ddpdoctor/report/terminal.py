"""The report for people: findings as a compiler would print them, then what was examined."""

from __future__ import annotations

from collections import Counter

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from ..evidence.units import counted
from ..finding import Finding, LoaderSummary, Report
from ..paths import place_text
from . import opening, wording
from .text import harmless, wrapped

_WIDTH = 80
_LABEL = 11
_FINDINGS_PER_CHECK, _LOADERS_PER_LINE = 12, 5
_STYLES = {
    **dict.fromkeys(("error", "crash", "hang", "wrong-data", "fail"), "bold red"),
    **dict.fromkeys(("warning", "incomplete"), "bold yellow"),
    **dict.fromkeys(("ok", "pass"), "green"),
    "note": "bold cyan",
    "skipped": "dim",
}


def render(report: Report, console: Console, full_notes: bool = False) -> None:
    page = _Page(console)
    page.opening(report)
    seen: Counter[str] = Counter()
    for finding in report.findings:
        seen[finding.check] += 1
        if seen[finding.check] <= _FINDINGS_PER_CHECK:
            is_folded = finding.severity == "note" and not full_notes
            (page.folded if is_folded else page.finding)(finding)
    if not full_notes and any(finding.severity == "note" for finding in report.findings):
        page.write("--notes prints the notes in full.\n", style="dim")
    for name, count in seen.items():
        if count > _FINDINGS_PER_CHECK:
            page.write(f"{count - _FINDINGS_PER_CHECK} more of {name} are in the JSON report.\n")
    page.examined(report)
    page.verdict(report)


class _Page:
    def __init__(self, console: Console) -> None:
        self._console = console
        self._width = max(40, min(console.width, _WIDTH)) if console.is_terminal else _WIDTH

    def line(self, *parts: str | tuple[str, str]) -> None:
        text = Text.assemble(*parts)
        text.rstrip()
        self._console.print(text, soft_wrap=True)

    def write(
        self,
        text: str,
        head: str = "",
        head_style: str = "",
        style: str = "",
        indent: int | None = None,
    ) -> None:
        """Text after a head, with the following lines indented."""
        indent = cell_len(head) if indent is None else indent
        first, *rest = wrapped(text, self._width - cell_len(head))
        self.line((head, head_style), (first, style))
        if indent != cell_len(head) and rest:
            rest = list(wrapped(harmless(text)[len(first) :].lstrip(), self._width - indent))
        for line in rest:
            self.line(" " * indent, (line, style))

    def labelled(self, label: str, text: str, style: str = "dim") -> None:
        self.write(text, f"  {harmless(label) + ':' if label else '':<{_LABEL - 1}} ", style)

    def opening(self, report: Report) -> None:
        if lines := opening.lines(report):
            self.line(("Passed", "bold green"))
            for label, text in lines:
                self.labelled(label, text)
            self.line()

    def folded(self, finding: Finding) -> None:
        head = f"{finding.severity}[{harmless(finding.check)}]: "
        self.write(wording.in_brief(finding), head, _STYLES[finding.severity], indent=4)

    def finding(self, finding: Finding) -> None:
        head = f"{finding.severity}[{harmless(finding.check)}]: "
        self.write(finding.title, head, _STYLES[finding.severity], "bold", indent=4)
        if finding.place is not None:
            self.write(place_text(finding.place), "  --> ", "blue")
            self._source(finding.place.line, finding.source)
        for label, text in wording.finding_lines(finding):
            self.labelled(label, text)
        self.labelled("fix", finding.fix.summary, "bold green")
        if finding.fix.verified:
            self.labelled(
                "verified",
                "with the patch, this is gone and the batches are the same",
                "bold green",
            )
        elif finding.fix.code:
            self.line()
            self.write(finding.fix.code, " " * 6, style="green")
        self.line()

    def _source(self, number: int, code: str) -> None:
        if code:
            first, *rest = wrapped(code, self._width - 12)
            self.line((f"{number:>5} | ", "blue"), first, " ..." if rest else "")

    def examined(self, report: Report) -> None:
        self.line(("Examined", "bold"))
        built_at: Counter[str] = Counter()
        for loader in report.loaders:
            line = place_text(loader.place) if loader.place else loader.name
            built_at[line] += 1
            if built_at[line] <= _LOADERS_PER_LINE:
                self._loader(loader)
        for line, count in built_at.items():
            if count > _LOADERS_PER_LINE:
                self.write(f"and {count - _LOADERS_PER_LINE:,} more at {line}; see --json", "  ")
        for text in wording.legend(report.loaders):
            self.write(text, "    ", style="dim")
        for label, text in wording.run_lines(report):
            self.labelled(label, text)
        if report.not_examined:
            self.line()
            self.line(("Not examined", "bold"))
        for omission in report.not_examined:
            self.write(f"{omission.what}: {omission.why}", "  - ")
        self.line()

    def _loader(self, loader: LoaderSummary) -> None:
        self.write(wording.loader_text(loader), "  ", indent=4)
        if loader.scan is not None:
            self.write(wording.scan_text(loader.scan), "    ")
        if wording.shows_matrix(loader):
            self._matrix(loader)

    def _matrix(self, loader: LoaderSummary) -> None:
        counts, rows = wording.matrix(loader)
        per_row = (self._width - 16) // 13
        for first in range(0, len(counts), per_row):
            columns = slice(first, first + per_row)
            self.line(
                (" " * 16 + "".join(f"{counted(n, 'worker'):<13}" for n in counts[columns]), "dim")
            )
            for method, cells in rows:
                texts = [
                    (
                        f"{harmless(wording.cell_text(cell)):<13}",
                        _STYLES.get(cell.outcome, "") if cell else "",
                    )
                    for cell in cells[columns]
                ]
                self.line((f"    {harmless(method):<12}", "dim"), *texts)

    def verdict(self, report: Report) -> None:
        word, reason = wording.outcome(report)
        self.write(reason, f"{word}: ", "bold " + _STYLES[report.verdict])
