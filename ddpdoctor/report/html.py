"""The report as one HTML file that needs nothing else, and runs no script."""

from __future__ import annotations

import base64
import contextlib
import itertools
from collections.abc import Iterable, Iterator
from html import escape
from importlib.resources import files
from pathlib import Path

from ..evidence.units import counted, size_text
from ..finding import Finding, LoaderSummary, Report
from ..paths import place_text
from . import plots, wording
from .text import harmless

_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"
# The browser decodes them: an image that is suspect could take our own process down.
_IMAGE_TYPES = {
    b"\xff\xd8\xff": "jpeg",
    b"\x89PNG": "png",
    b"GIF8": "gif",
    b"RIFF": "webp",
    b"BM": "bmp",
}
_THUMBNAILS, _LARGEST_IMAGE = 7, 1 << 20


def _text(words: object) -> str:
    return escape(harmless(str(words)))


def _definitions(lines: Iterable[tuple[str, str]]) -> str:
    return f"<dl>{''.join(f'<dt>{_text(a)}</dt><dd>{_text(b)}</dd>' for a, b in lines)}</dl>"


def _thumbnails(finding: Finding) -> Iterator[str]:
    for sample in finding.samples[:200]:
        for name in sample["files"][:2]:
            with contextlib.suppress(OSError, ValueError):
                path = Path(name)
                data = (
                    path.read_bytes()
                    if path.is_file() and path.stat().st_size <= _LARGEST_IMAGE
                    else b""
                )
                kind = next(
                    (kind for magic, kind in _IMAGE_TYPES.items() if data.startswith(magic)), None
                )
                if kind is not None and (kind != "webp" or data[8:12] == b"WEBP"):
                    source = f"data:image/{kind};base64,{base64.b64encode(data).decode()}"
                    caption = (
                        f"<figcaption>{_text(sample['index'])}: {_text(path.name)}</figcaption>"
                    )
                    image = f'<img src="{source}" alt="cannot be shown">'
                    yield f'<figure class="thumbnail">{image}{caption}</figure>'


def _finding(finding: Finding) -> Iterator[str]:
    badge = f'<span class="{finding.severity}">{finding.severity}[{_text(finding.check)}]</span>'
    yield f"<article><h3>{badge} {_text(finding.title)}</h3>"
    if finding.place is not None:
        yield f'<div class="place">{_text(place_text(finding.place))}</div>'
    if finding.source:
        yield f"<pre>{_text(finding.source)}</pre>"
    fix = finding.fix
    yield _definitions(
        [*wording.finding_lines(finding), ("verified fix" if fix.verified else "fix", fix.summary)]
    )
    if fix.diff or fix.code:
        yield f"<pre>{_text(fix.diff or fix.code)}</pre>"
    thumbnails = "".join(itertools.islice(_thumbnails(finding), _THUMBNAILS))
    yield f'<div class="row">{thumbnails}</div></article>'


def _loader(loader: LoaderSummary) -> Iterator[str]:
    yield f"<h3>{_text(wording.loader_text(loader))}</h3>"
    if loader.scan is not None:
        yield f"<p>{_text(wording.scan_text(loader.scan))}</p>"
    elif loader.matrix:
        counts, rows = wording.matrix(loader)
        heads = "".join(f"<th>{counted(count, 'worker')}</th>" for count in counts)
        yield f'<div class="row"><div><table><tr><th></th>{heads}</tr>'
        for method, cells in rows:
            texts = (
                f'<td class="{_text(c.outcome) if c else ""}">{_text(wording.cell_text(c))}</td>'
                for c in cells
            )
            yield f"<tr><th>{_text(method)}</th>{''.join(texts)}</tr>"
        yield '</table><div class="place">* as the job runs it</div></div>'
        rates = [
            (
                f"{method}, " * bool(cell.num_workers) + counted(cell.num_workers, "worker"),
                cell.samples_per_second,
            )
            for method, cells in rows
            for cell in cells
            if cell and cell.samples_per_second
        ]
        yield plots.bars("Samples a second", rates) + "</div>"


def _usage(report: Report) -> Iterator[str]:
    usage = report.usage
    rates = [
        (b["seconds"], max(0, b["scanned"] - a["scanned"]) / max(b["seconds"] - a["seconds"], 1e-3))
        for a, b in itertools.pairwise(usage)
    ]
    memory = [(point["seconds"], point["memory"]) for point in usage]
    yield '<div class="row">'
    yield plots.over_time("Memory of the job", memory, size_text)
    yield plots.over_time("Samples scanned a second", rates, lambda rate: f"{rate:,.0f}")
    yield "</div>"


def _collectives(report: Report) -> Iterator[str]:
    ranks = sorted({rank for row in report.collectives for rank in row["ranks"]}, key=int)
    heads = "".join(f"<th>rank {_text(rank)}</th>" for rank in ranks)
    yield f"<h2>The last collectives</h2><table><tr><th></th>{heads}</tr>"
    for row in report.collectives:
        style = "" if row["agree"] else "differs"
        cells = "".join(
            f'<td class="{style}">{_text(row["ranks"].get(rank, ""))}</td>' for rank in ranks
        )
        yield f"<tr><th>{_text(row['number'])}</th>{cells}</tr>"
    yield "</table>"


def render(report: Report) -> bytes:
    word, reason = wording.outcome(report)
    style = files(__package__).joinpath("page.css").read_text()
    parts = [
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">',
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>ddpdoctor: {_text(report.target)}</title><style>{style}</style></head><body>",
        f'<h1>ddpdoctor {_text(report.command)}: <span class="{word}">{word}</span></h1>',
        f"<p>{_text(reason)}</p>",
        *(part for finding in report.findings for part in _finding(finding)),
        *(_collectives(report) if report.collectives else ()),
        "<h2>Examined</h2>",
        *(part for loader in report.loaders for part in _loader(loader)),
        _definitions(wording.run_lines(report)),
        *_usage(report),
    ]
    if report.not_examined:
        parts += [
            "<h2>Not examined</h2>",
            _definitions((g.what, g.why) for g in report.not_examined),
        ]
    return "\n".join([*parts, "</body></html>\n"]).encode()
