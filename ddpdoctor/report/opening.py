"""What a pass opens with: what was shown to work, and how far that goes."""

from __future__ import annotations

from collections.abc import Iterator

from ..evidence.units import counted
from ..finding import LoaderSummary, Report
from . import wording

_BEYOND = {
    "check": "the other samples (scan-dataset), training (rehearse)",
    "scan-dataset": "other start methods (check), training (rehearse)",
    "rehearse": "the other samples (scan-dataset), the steps that were left out",
    "all": "the steps that were left out",
}


def lines(report: Report) -> list[tuple[str, str]]:
    if report.verdict != "pass" or report.interrupted or report.command not in _BEYOND:
        return []
    run = dict(report.run)
    shown = [*_of_trials(report.loaders), *_of_scans(report.loaders), *_of_script(run)]
    is_folder = not any(loader.start_method for loader in report.loaders) and report.loaders
    beyond = ["what a job makes of the files" if is_folder else _BEYOND[report.command]]
    beyond += ["a real device"] * ("stand-in" in run.get("devices", ""))
    beyond += ["the model's values"] * (run.get("values", "real") != "real")
    if report.not_examined:
        beyond.append(f"{len(report.not_examined)} more under Not examined")
    return [("works", "\n".join(shown)), ("not tried", ", ".join(beyond))] if shown else []


def _of_trials(loaders: list[LoaderSummary]) -> Iterator[str]:
    """A start method counts if it worked for every loader that was tried with it."""
    tried = filter(wording.shows_matrix, loaders)
    working = [x for x in tried if any(cell.outcome == "ok" and cell.batches for cell in x.matrix)]
    cells = [cell for loader in working for cell in loader.matrix if cell.start_method]
    failed = {cell.start_method for cell in cells if cell.outcome != "ok"}
    methods = sorted({cell.start_method or "" for cell in cells} - failed)
    if working:
        under = f", under {', '.join(methods)}" if methods else ""
        yield f"the first batches of {counted(len(working), 'loader')}{under}"


def _of_scans(loaders: list[LoaderSummary]) -> Iterator[str]:
    if count := sum(loader.scan.get("scanned", 0) for loader in loaders if loader.scan):
        yield f"loading all {counted(count, 'sample')}"


def _of_script(run: dict[str, str]) -> Iterator[str]:
    if "trained" in run:
        yield f"training: {run['trained']}" + (f"; {run['ranks']}" if "ranks" in run else "")
    if "script" in run:
        yield f"the script {run['script']}"
    if "resumed" in run:
        yield "resuming from its own checkpoint"
