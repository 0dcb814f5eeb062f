"""Wording and judgements that several checks share."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Hashable, Iterable
from typing import Any, TypeVar

from ddpdoctor.evidence.base import Failure, Frame
from ddpdoctor.evidence.loaders import BatchLoaded, TrialEnded
from ddpdoctor.evidence.messages import abridged, telling_lines
from ddpdoctor.evidence.view import Evidence, LoaderView
from ddpdoctor.finding import Finding, Fix, Severity
from ddpdoctor.paths import place_text, shown
from ddpdoctor.summary.coverage import cell_name

T = TypeVar("T")
K = TypeVar("K", bound=Hashable)
_STACK_FRAMES = 5
_NATIVE_FRAMES = 4
_MESSAGE_LINES = 6
_METHOD_SOURCES = {
    "parent": ", as its rank was started that way (by mp.spawn)",
    "multiprocessing_context": " (multiprocessing_context)",
    "set_start_method": " (set_start_method)",
}


def grouped(items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    groups: dict[K, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def listed(words: Iterable[str]) -> str:
    *rest, last = words
    return f"{', '.join(rest)} and {last}" if rest else last


def cause_of(failure: Failure) -> str:
    place = failure.place
    return f"{failure.type} at {place.file}:{place.line}" if place else failure.type


def severity_of(view: LoaderView, results: list[TrialEnded]) -> Severity:
    if any(view.is_like_job(result.trial) and not result.after_cut for result in results):
        return "error"
    # A job that uses workers may rely on them, so a failure only without workers is a note.
    only_without_workers = view.facts.workers and not any(r.trial.workers for r in results)
    return "note" if only_without_workers else "warning"


def cells_text(results: list[TrialEnded]) -> str:
    by_method = grouped({r.trial.id: r.trial for r in results}.values(), lambda trial: trial.method)
    parts = []
    for method, trials in by_method.items():
        counts = sorted({trial.workers for trial in trials})
        many = f"{method}, {listed(map(str, counts))} workers"
        parts.append(many if len(counts) > 1 else cell_name(trials[0]))
    return "; ".join(parts)


def job_text(view: LoaderView, cells: list[TrialEnded], severity: Severity) -> str:
    """Why this is, or is not, a failure of the job as it is configured."""
    facts = view.facts
    uses = "uses no workers"
    if facts.workers:
        uses = f"uses {facts.method} with num_workers={facts.workers}"
        uses += _METHOD_SOURCES.get(facts.method_source, "")
    if severity == "error" or any(view.is_like_job(cell.trial) for cell in cells):
        needs_spawn = all(cell.trial.method not in ("fork", None) for cell in cells)
        is_by_ddp = facts.workers and facts.method_source == "parent" and needs_spawn
        return uses + ("; that is why it works without DDP" if is_by_ddp else "")
    if not any(map(view.is_like_job, facts.trials)):
        return f"{uses}, which was not tried"
    return uses + (
        ", and is spared as it stands" if facts.workers else ", so it is spared until it does"
    )


def from_trials(
    view: LoaderView,
    results: list[TrialEnded],
    title: str,
    place: Frame | None,
    fix: Fix,
    details: Iterable[tuple[str, str]] = (),
    severity: Severity | None = None,
    **rest: Any,
) -> Finding:
    """A finding that some cells of a loader's matrix showed."""
    severity = severity or severity_of(view, results)
    cells = [result for result in results if result.trial.purpose == "matrix"]
    lines = list(details)
    if cells:
        lines.append(("shows in", f"{view.name} with {cells_text(cells)}"))
        lines.append(("the job", job_text(view, cells, severity)))
    finding = Finding(
        severity, title, place or view.facts.place, fix, lines, loader=view.name, **rest
    )
    finding.explains += [result.trial.id for result in results]
    finding.evidence["cells"] = [
        {"start_method": r.trial.method, "num_workers": r.trial.workers, "rank": r.trial.rank}
        for r in cells
    ]
    return finding


def most_telling(view: LoaderView, results: list[TrialEnded]) -> TrialEnded:
    return next((result for result in results if view.is_like_job(result.trial)), results[0])


def message_text(failure: Failure) -> str:
    lines = telling_lines(failure.message)
    if len(lines) > _MESSAGE_LINES:
        lines = [lines[0], "...", *lines[2 - _MESSAGE_LINES :]]
    text = "\n".join(abridged(line, 400) for line in lines)
    return ": ".join(filter(None, (failure.type, text)))


def _frame_text(frame: Frame) -> str:
    if not frame.line:
        return f"{frame.function} ({os.path.basename(frame.file)})"
    if frame.user:
        return f"{frame.function} at {place_text(frame)}"
    file = (
        frame.file.rpartition("-packages/")[2]
        if "-packages/" in frame.file
        else os.path.basename(frame.file)
    )
    return f"{frame.function} at {file}:{frame.line}"


def stack_details(frames: list[Frame]) -> list[tuple[str, str]]:
    """The user's frames inside the loader or process, then the library and native frames below.

    Empty where that would only repeat the finding's own line.
    """
    python = [frame for frame in frames if frame.line]
    entered = [
        n
        for n, f in enumerate(python)
        if f.file.endswith(("_utils/fetch.py", "multiprocessing/process.py"))
    ]
    python = python[entered[-1] + 1 :] if entered else python
    kept = [frame for frame in python if frame.user][-_STACK_FRAMES:]
    kept += [frame for frame in python[-1:] if not frame.user]
    kept += [f for f in frames if not f.line and not f.function.startswith("0x")][-_NATIVE_FRAMES:]
    is_news = len(kept) > 1 or (kept and not kept[0].user)
    return [("stack", "\n".join(map(_frame_text, kept)))] if is_news else []


def failure_evidence(failure: Failure) -> dict[str, Any]:
    return {
        "type": failure.type,
        "message": failure.message,
        "stack": [
            {"file": shown(f.file), "line": f.line, "function": f.function} for f in failure.frames
        ],
    }


def trial_samples(result: TrialEnded) -> list[dict[str, Any]]:
    if result.index is None or result.stage != "sample":
        return []
    return [{"index": result.index, "files": [shown(path) for path in result.files]}]


def some(names: list[str], most: int = 3) -> str:
    return listed([*names[:most], *[f"{len(names) - most:,} more"] * (len(names) > most)])


def batches_of(evidence: Evidence, view: LoaderView) -> list[BatchLoaded]:
    return [batch for result in view.cells for batch in evidence.during(result.trial, BatchLoaded)]


def failing_with(
    evidence: Evidence, view: LoaderView, pattern: re.Pattern[str]
) -> list[TrialEnded]:
    failed = evidence.open_failures(view)
    return [
        result for result in failed if result.failure and pattern.search(result.failure.message)
    ]
