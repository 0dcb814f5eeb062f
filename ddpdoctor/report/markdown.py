"""The report as Markdown, to paste into an issue."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator

from ..evidence.units import counted
from ..finding import Finding, LoaderSummary, Report
from ..paths import place_text
from . import opening, wording
from .text import harmless

# What could start emphasis, a link, HTML, a table cell, a formula, a mention or an emoji.
# An underscore inside a word cannot.
_MARKUP = re.compile(
    r"[\\`*\[\]<>|~&$@#!]|(?<![^\W_])_|_(?![^\W_])|:(?=\w+:|//)|(?<=www)\.|^[-+=]|(?<=^\d)[.)]"
)


def _text(words: str) -> str:
    lines = harmless(words).split("\n")
    return "<br>".join(
        _MARKUP.sub(lambda found: f"&#{ord(found[0])};", line.strip()) for line in lines
    )


def _block(code: str, language: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall(r"`+", code))])
    return f"{fence}{language}\n{harmless(code).rstrip()}\n{fence}"


def _items(lines: Iterable[tuple[str, str]]) -> str:
    return "\n".join(f"- **{_text(label)}:** {_text(text)}" for label, text in lines)


def _finding(finding: Finding) -> Iterator[str]:
    yield f"### {finding.severity} ({_text(finding.check)}): {_text(finding.title)}"
    if finding.place is not None:
        yield _text(place_text(finding.place))
    if finding.source:
        yield _block(finding.source, "python")
    yield _items(wording.finding_lines(finding))
    yield f"**{'Verified fix' if finding.fix.verified else 'Fix'}:** {_text(finding.fix.summary)}"
    if finding.fix.diff or finding.fix.code:
        yield _block(finding.fix.diff or finding.fix.code, "diff" if finding.fix.diff else "python")


def _loader(loader: LoaderSummary) -> Iterator[str]:
    yield _text(
        wording.loader_text(loader) + (f": {wording.scan_text(loader.scan)}" if loader.scan else "")
    )
    if wording.shows_matrix(loader):
        counts, rows = wording.matrix(loader)
        table = [["", *(counted(count, "worker") for count in counts)], ["---"] * (len(counts) + 1)]
        table += [
            [_text(method), *(_text(wording.cell_text(c)) for c in cells)] for method, cells in rows
        ]
        yield "\n".join(f"| {' | '.join(row)} |" for row in table)


def render(report: Report) -> bytes:
    word, reason = wording.outcome(report)
    parts = [f"## ddpdoctor {_text(report.command)}: {word}", _text(reason)]
    parts.append(_items(opening.lines(report)))
    notes = [finding for finding in report.findings if finding.severity == "note"]
    parts += [part for f in report.findings if f.severity != "note" for part in _finding(f)]
    if notes:
        lines = ((note.check, f"{wording.in_brief(note)}. {note.fix.summary}") for note in notes)
        parts += ["### Notes", _items(lines)]
    parts += ["### Examined", *(part for loader in report.loaders for part in _loader(loader))]
    parts += map(_text, wording.legend(report.loaders))
    parts.append(_items(wording.run_lines(report)))
    if report.not_examined:
        parts += ["### Not examined", _items((gap.what, gap.why) for gap in report.not_examined)]
    return ("\n\n".join(filter(None, parts)) + "\n").encode()
