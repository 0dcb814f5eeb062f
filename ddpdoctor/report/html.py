"""The report as one HTML file that needs nothing else, and runs no script."""

from __future__ import annotations

from ..evidence.units import counted
from ..finding import Report
from ..paths import place_text
from . import opening, plots, wording
from .text import harmless
from .thumbnails import thumbnails


def render(report: Report) -> bytes:
    import jinja2  # not needed for --help

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        finalize=_visible,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    environment.globals.update(
        counted=counted,
        opening=opening,
        place_text=place_text,
        plots=plots,
        thumbnails=thumbnails,
        wording=wording,
    )
    ranks = sorted({rank for row in report.collectives for rank in row["ranks"]}, key=int)
    return environment.get_template("page.html").render(report=report, ranks=ranks).encode()


def _visible(value: object) -> object:
    """Escaping leaves control characters as they are. What a macro made is finished already."""
    return value if hasattr(value, "__html__") else harmless(str(value))
