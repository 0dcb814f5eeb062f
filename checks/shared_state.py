"""State that loading should leave alone: a shared file position, and the stored data."""

from __future__ import annotations

from collections.abc import Iterator

from ddpdoctor.evidence.loaders import TrialEnded
from ddpdoctor.evidence.measures import Inspected, Inventory, Mutation, SharedHandle
from ddpdoctor.evidence.view import Evidence, LoaderView
from ddpdoctor.finding import Finding, Fix, Severity, check
from ddpdoctor.paths import shown

from .common import from_trials, grouped, message_text
from .pickle_fixes import lazy_property


def _severity(evidence: Evidence, view: LoaderView, handle: SharedHandle) -> Severity:
    if any(stock.has_process_lock for stock in evidence.about(view, Inventory)):
        return "note"
    facts = view.facts
    is_raced = facts.method == "fork" and facts.workers > 1 and not facts.assumed
    # If no attribute of the dataset holds the handle, a thread in the parent may have moved the
    # position instead of a worker, so it is only a warning.
    return "error" if is_raced and handle.path else "warning"


def _same_cause(evidence: Evidence, view: LoaderView, handle: SharedHandle) -> list[TrialEnded]:
    """The failures that this handle explains.

    Forked workers fail on each other's bytes, and spawned ones because it cannot be pickled.
    """
    fails_alone = any(r.failure and not r.trial.workers for r in view.cells)
    return [
        result
        for result in evidence.open_failures(view)
        if (result.trial.method == "fork" and not fails_alone)
        or (
            handle.path
            and result.culprits
            and all(culprit.path.startswith(handle.path) for culprit in result.culprits)
        )
    ]


@check("shared-handle")
def shared_handle(evidence: Evidence) -> Iterator[Finding]:
    """Forked workers inherit an open file, archive or socket, and share its position."""
    for view in evidence.loaders:
        seen = [(r, h) for r in view.cells for h in evidence.during(r.trial, SharedHandle)]
        if any(r.culprits and view.is_like_job(r.trial) for r in view.cells):
            continue  # the job spawns and fails at pickling, which unpicklable-object reports
        for group in grouped(seen, lambda pair: str(pair[1].place or pair[1].name)).values():
            handle, severity = group[0][1], _severity(evidence, view, group[0][1])
            related = _same_cause(evidence, view, handle) if severity != "note" else []
            what = shown(handle.name) if handle.kind == "file" else handle.name
            proof = "moved its parent's position" if handle.kind == "file" else "read from it"
            details = [
                ("seen", f"a worker {proof} while it loaded a sample"),
                ("effect", "workers that read at once get each other's bytes, often with no error"),
            ]
            broken = next((r.failure for r in related if not r.culprits), None)
            details += [("error", message_text(broken))] if broken else []
            details += [("spawn", "cannot send it at all")] * any(r.culprits for r in related)
            finding = from_trials(
                view,
                [result for result, _ in group],
                f"forked workers share {f'{handle.path} ({what})' if handle.path else what}",
                handle.place or view.facts.dataset_place,
                Fix(
                    "Open it in each worker, on first use.",
                    lazy_property(handle.owner, handle.attribute, handle.expression, []),
                ),
                details,
                severity,
                evidence={"path": handle.path, "file": what},
                cause=str(handle.place or what),
            )
            raced = [result.trial.id for result, _ in group if result.trial.workers > 1]
            finding.wrong_data = raced * (severity != "note")
            finding.explains = [result.trial.id for result in related]
            finding.explains += [f"{view.facts.key} {handle.path}"] * (severity != "note")
            yield finding


def _lasts(view: LoaderView, mutation: Mutation) -> str:
    """Why the change affects later samples in the real job; "" if it does not."""
    facts = view.facts
    if not facts.workers:
        return "with no workers, the change builds up from epoch to epoch"
    if facts.persistent:
        return "persistent workers keep the change from epoch to epoch"
    if mutation.is_shared:
        return "the data is shared among processes, so the change stays"
    return "samples overlap in it, so each spoils the next" if mutation.overlaps else ""


@check("mutated-dataset")
def mutated_dataset(evidence: Evidence) -> Iterator[Finding]:
    """Loading a sample changes the stored data, so the sample is different the next time."""
    for view in evidence.loaders:
        found = (record.mutation for record in evidence.about(view, Inspected))
        mutation = next(filter(None, found), None)
        if mutation is None:
            continue
        lasts = _lasts(view, mutation)
        second = f"raises {mutation.error}" if mutation.error else "differs, under the same seeds"
        yield Finding(
            "error" if lasts else "warning",
            f"loading a sample changes {mutation.path}",
            mutation.place or view.facts.dataset_place or view.facts.place,
            Fix(
                "Indexing gives the stored item or a view of it. Copy it before it is changed: "
                ".copy() for an array, .clone() for a tensor, copy.deepcopy for a dict."
            ),
            [
                ("seen", f"sample {mutation.index}, loaded again, {second}"),
                ("the job", lasts or "is spared only while its workers are made anew each epoch"),
            ],
            {"path": mutation.path},
            loader=view.name,
            cause=f"{mutation.place} {mutation.path.rpartition('.')[2]}",
            wrong_data=[r.trial.id for r in view.cells if lasts and view.is_like_job(r.trial)],
        )
