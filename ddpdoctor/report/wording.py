"""Phrases that several formats share."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from ..evidence.loaders import START_METHODS
from ..evidence.units import counted, numbered
from ..finding import SEVERITIES, Cell, Finding, LoaderSummary, Report
from ..paths import at, place_text
from . import bad_list

_SAMPLES_SHOWN = 6
_REFUSALS_SHOWN = 10


def outcome(report: Report) -> tuple[str, str]:
    """The verdict, and what it rests on."""
    is_applied = "applied" in dict(report.run)
    tally = Counter(
        "cure" if is_applied and f.fix.verified else f.severity for f in report.findings
    )
    counts = ", ".join(counted(tally[name], name) for name in ("cure", *SEVERITIES) if tally[name])
    word = "interrupted" if report.interrupted else report.verdict
    return word, f"{counts or 'no findings'} in {report.target}"


def in_brief(finding: Finding) -> str:
    return finding.title + (f" ({place_text(finding.place)})" if finding.place else "")


def finding_lines(finding: Finding) -> Iterator[tuple[str, str]]:
    """All but its title, place and fix."""
    yield from finding.details
    samples = finding.samples
    if any(sample["files"] for sample in samples):
        shown = _SAMPLES_SHOWN
        lines = [f"{_index_text(s)}  {files_text(s['files'])}" for s in samples[:shown]]
    else:
        shown = 4 * _SAMPLES_SHOWN
        lines = [", ".join(map(_index_text, samples[:shown]))]
    if len(samples) > shown:
        where = "--bad-list and --json have" if bad_list.lists(finding) else "--json has"
        is_cut = finding.evidence.get("unlisted") or finding.evidence.get("count", 0) > len(samples)
        amount = f"the first {len(samples):,} that were found" if is_cut else "them all"
        lines.append(f"and {len(samples) - shown:,} more; {where} {amount}")
    if samples:
        yield "samples" if len(samples) > 1 else "sample", "\n".join(lines)
    if finding.simulated:
        yield "basis", "the stand-in accelerator; no real device was used"


def run_lines(report: Report) -> Iterator[tuple[str, str]]:
    guard = report.guard
    yield from report.run
    if guard["protection"]:
        yield "guard", guard["protection"]
    if guard["diverted"]:
        yield "diverted", f"to scratch and discarded: {files_text(guard['diverted'])}"
    if guard.get("written"):
        yield (
            "written",
            "really:\n" + "\n".join(name.replace("\n", "\\n") for name in guard["written"]),
        )
    if guard["refused"]:
        lines = [f"{refusal['what']} ({refusal['kind']})" for refusal in guard["refused"]]
        if len(lines) > _REFUSALS_SHOWN:
            lines[_REFUSALS_SHOWN:] = [
                f"and {len(lines) - _REFUSALS_SHOWN:,} more; --json has them all"
            ]
        yield "refused", "\n".join(lines)


def loader_text(loader: LoaderSummary) -> str:
    facts = [loader.dataset]
    facts += [counted(loader.length, "sample")] if loader.length is not None else []
    facts += [f"batches of {loader.batch_size}"] if loader.batch_size else []
    where = at(loader.place)
    return f"{loader.name}{where} ({', '.join(facts)})"


def shows_matrix(loader: LoaderSummary) -> bool:
    """A scan's own trial of one batch makes no table."""
    return len(loader.matrix) > (loader.scan is not None)


def matrix(loader: LoaderSummary) -> tuple[list[int], list[tuple[str, list[Cell | None]]]]:
    """The worker counts, and a row for each start method."""
    counts = sorted({cell.num_workers for cell in loader.matrix})
    cells = {(cell.start_method, cell.num_workers): cell for cell in loader.matrix}
    methods = [m for m in START_METHODS if any(m == method for method, _ in cells)] or [
        loader.start_method
    ]
    # With no workers the start method plays no part: one trial serves all rows.
    return counts, [
        (method, [cells.get((method, n) if n or row else (None, 0)) for n in counts])
        for row, method in enumerate(methods)
    ]


def cell_text(cell: Cell | None) -> str:
    if cell is None:
        return ""
    return (
        cell.outcome + " *" * cell.own + (" =" if cell.shares_run else " +" * cell.by_fork_server)
    )


def legend(loaders: Iterable[LoaderSummary]) -> list[str]:
    cells = [cell for loader in loaders if shows_matrix(loader) for cell in loader.matrix]
    marks = {
        "* as the job runs it. Each cell loads the first batches.": any(c.own for c in cells),
        "+ forked from a process that had imported the script's libraries.": any(
            cell.by_fork_server for cell in cells
        ),
        "= one run with the cell below it, since real spawning had worked.": any(
            cell.shares_run for cell in cells
        ),
    }
    return [text for text, is_used in marks.items() if is_used]


def _index_text(sample: dict[str, Any]) -> str:
    if "worker" in sample:
        return f"{sample['index']} (worker {sample['worker']}, at {sample['worker_position']})"
    inner = (
        f" ({sample['inner_dataset']}[{sample['inner_index']}])" if "inner_index" in sample else ""
    )
    return f"{sample['index']}{inner}"


def files_text(files: list[str]) -> str:
    more = f" and {len(files) - 3:,} more" if len(files) > 3 else ""
    return ", ".join(name.replace("\n", "\\n") for name in files[:3]) + more


def scan_text(scan: dict[str, Any]) -> str:
    if "same_as" in scan:
        return f"its dataset was scanned through {scan['same_as']}"
    amount = f"all {scan['scanned']:,}" if scan["complete"] else f"{scan['scanned']:,}"
    how = f" in {scan['seconds']:.1f} s by {counted(scan['processes'], 'process')}"
    how += f" on each of {scan['nodes']} nodes" if scan["nodes"] > 1 else ""
    how += f"; {scan['resumed']:,} of them before it was resumed" if scan["resumed"] else ""
    how += "; the stream then repeats them" if scan.get("repeats") else ""
    if scan["lost_nodes"]:
        how += f"; the share of {numbered('rank', scan['lost_nodes'])}, which was lost, was redone"
    how += f"; labels in {', '.join(scan['label_fields'][:4])}" if scan["label_fields"] else ""
    return f"{amount} scanned{how if scan['processes'] else ''}"
