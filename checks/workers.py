"""A loader fails, and no more exact cause fits."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from ddpdoctor.evidence.base import Failure
from ddpdoctor.evidence.loaders import FieldShapes, TrialEnded
from ddpdoctor.evidence.view import Evidence, LoaderView
from ddpdoctor.finding import Finding, Fix, check

from . import live
from .common import (
    cause_of,
    failure_evidence,
    from_trials,
    grouped,
    message_text,
    most_telling,
    stack_details,
    trial_samples,
)
from .known_errors import with_cause

_DOING = {
    "sample": "while loading a sample",
    "collate": "in the collate function",
    "init": "as it starts (worker_init_fn or __iter__)",
    "sampler": "in the sampler",
    "unpickle": "while it rebuilds the dataset",
    "pin": "while pinning a batch",
    "receive": "while receiving a batch",
}
_SCAN_ADVICE = "`ddpdoctor scan-dataset` names every sample that does this."


def _groups(
    evidence: Evidence, wanted: Callable[[TrialEnded], bool]
) -> Iterator[tuple[LoaderView, list[TrialEnded], TrialEnded, Failure]]:
    for view in evidence.loaders:
        failed = [result for result in evidence.open_failures(view) if wanted(result)]
        for results in grouped(failed, lambda r: r.failure and cause_of(r.failure)).values():
            chosen = most_telling(view, results)
            assert chosen.failure is not None
            yield view, results, chosen, chosen.failure


def _symptom(
    view: LoaderView, results: list[TrialEnded], verb: str, fix: Fix, what: tuple[str, str]
) -> Finding:
    chosen = most_telling(view, results)
    failure = chosen.failure
    assert failure is not None
    who = (
        f"a worker of {view.name}"
        if chosen.trial.workers and chosen.stage not in ("start", "receive", "pin")
        else view.name
    )
    return from_trials(
        view,
        results,
        f"{who} {verb} {_DOING.get(chosen.stage, 'as it starts')}",
        failure.place,
        fix,
        [what, *stack_details(failure.frames)],
        evidence={**failure_evidence(failure), "stage": chosen.stage},
        samples=trial_samples(chosen),
        simulated=failure.simulated,
        cause=cause_of(failure) + ("" if failure.place else view.name),
    )


def _only_under(view: LoaderView, results: list[TrialEnded]) -> str:
    """Return "fork" or "spawn" if only that kind of worker fails and the other works, else ""."""
    failing = {result.trial.method for result in results}
    tried = [result for result in view.results if result.trial.purpose in ("matrix", "control")]
    passing = {result.trial.method for result in tried if result.outcome == "ok"}
    if failing == {"fork"} and passing & {"spawn", "forkserver"}:
        return "fork"
    return "spawn" if failing <= {"spawn", "forkserver"} and "fork" in passing else ""


@check("collate-error")
def collate_error(evidence: Evidence) -> Iterator[Finding]:
    """The collate function cannot make a batch of the samples."""
    for view, results, chosen, failure in _groups(
        evidence, lambda r: r.stage == "collate" and r.outcome == "error"
    ):
        differing = [field for field in chosen.fields if len(set(field.looks)) > 1]
        title = f"{view.name} cannot collate a batch"
        title += f": {differing[0].path} differs between samples" if differing else ""
        details = [("error", message_text(failure))]
        details += [("field", _field_text(field)) for field in (differing or chosen.fields)[:3]]
        indexes = _odd_indexes(differing[0]) if differing else (chosen.index or [])[:8]
        yield from_trials(
            view,
            results,
            title,
            failure.place,
            _collate_fix(view, differing[0] if differing else None),
            details + (stack_details(failure.frames) if failure.place else []),
            evidence={
                **failure_evidence(failure),
                "fields": [_field_evidence(f) for f in chosen.fields],
            },
            samples=[{"index": index, "files": []} for index in indexes],
            cause=cause_of(failure) + ("" if failure.place else view.facts.key),
        )


def _by_look(field: FieldShapes) -> list[tuple[str, list[object]]]:
    groups = grouped(zip(field.looks, field.indexes, strict=True), lambda pair: pair[0])
    pairs = [(look, [index for _, index in members]) for look, members in groups.items()]
    return sorted(pairs, key=lambda pair: -len(pair[1]))


def _odd_indexes(field: FieldShapes) -> list[object]:
    """The samples whose form differs from the majority's; or all, if no form has a majority."""
    (_, usual), *others = _by_look(field)
    is_majority = 2 * len(usual) > len(field.indexes)
    return [index for _, indexes in others for index in indexes] if is_majority else field.indexes


def _field_text(field: FieldShapes) -> str:
    groups = _by_look(field)
    lines = [f"{field.path} is"]
    for look, indexes in groups[:4]:
        more = ", ..." if len(indexes) > 4 else ""
        lines.append(f"  {look} at index {', '.join(map(str, indexes[:4]))}{more}")
    return "\n".join(lines + ([f"  and {len(groups) - 4} other forms"] if len(groups) > 4 else []))


def _field_evidence(field: FieldShapes) -> dict[str, object]:
    return {
        "path": field.path,
        "forms": [{"form": look, "indexes": at} for look, at in _by_look(field)],
    }


def _collate_fix(view: LoaderView, field: FieldShapes | None) -> Fix:
    if field is None and view.facts.default_collate:
        return Fix(
            "The default collate function takes tensors, arrays, numbers, strings, and dicts or "
            "lists of these. Convert the field in the dataset, or pass a collate_fn."
        )
    if field is None:
        return Fix(f"Make {view.facts.collate} handle samples of the form shown.")
    if "None" in field.types:
        return Fix(
            "Do not return None from the dataset; or drop such samples as the batch is made.",
            "def collate(rows):\n"
            "    return default_collate([row for row in rows if row is not None])"
            if field.path == "sample"
            else "",
        )
    if len(field.types) > 1 or field.has_keys or not view.facts.default_collate:
        return Fix(f"Give {field.path} one form in all samples, or handle each in collate_fn.")
    item = "row" + field.path.removeprefix("sample")
    return Fix(
        f"Resize or crop {field.path} to one shape in the dataset. If its length varies by "
        f"design, pass {view.name} a collate_fn that pads it.",
        "def collate(rows):\n"
        f"    items = [torch.as_tensor({item}) for row in rows]\n"
        "    padded = pad_sequence(items, batch_first=True)\n"
        "    ...  # default_collate for the other fields",
    )


@check("worker-error", is_symptom=True)
def worker_error(evidence: Evidence) -> Iterator[Finding]:
    """The dataset, sampler or worker_init_fn raises an exception."""
    for view, results, chosen, failure in _groups(evidence, lambda r: r.outcome == "error"):
        fix = Fix(_error_advice(view, results, chosen, failure))
        what = ("error", message_text(failure))
        finding = _symptom(view, results, f"raises {failure.type}", fix, what)
        finding = with_cause(finding, failure)
        if not all(result.failure for result in view.cells):
            finding.fix = fix  # what the other cells show says more than the error does
        yield finding


def _error_advice(
    view: LoaderView, results: list[TrialEnded], chosen: TrialEnded, failure: Failure
) -> str:
    if "daemonic processes" in failure.message:
        return (
            "Workers are daemonic, and may not start processes. Do the work in the worker itself "
            "and raise num_workers, or use a ThreadPoolExecutor."
        )
    if view.facts.workers and not any(result.trial.workers for result in results):
        return (
            "It fails only with num_workers=0, where worker_init_fn does not run and "
            "get_worker_info() is None. Handle that if you want to debug without workers."
        )
    match _only_under(view, results):
        case "fork":
            return (
                "It fails only in forked workers: open or create this in the worker, on first use."
            )
        case "spawn":
            return (
                "It fails only in spawned workers, which get what is pickled and nothing else. "
                "Set this up in worker_init_fn, or on first use."
            )
    return "Correct the error at this line. " + (_SCAN_ADVICE if chosen.stage == "sample" else "")


@check("worker-crash", is_symptom=True)
def worker_crash(evidence: Evidence) -> Iterator[Finding]:
    """A worker is killed by a signal, or exits."""
    for view, results, _, failure in _groups(evidence, lambda r: r.outcome == "crash"):
        advice = {
            "fork": "It dies only in forked workers: this native code does not survive a fork. "
            "Initialise it in the worker, or pass multiprocessing_context='spawn'.",
            "spawn": "It dies only in spawned workers: a pointer or handle was pickled as a plain "
            "number. Create it in the worker, on first use.",
        }.get(_only_under(view, results), f"Validate the input before this call. {_SCAN_ADVICE}")
        if failure.type == "SIGKILL":
            advice = (
                "One of the job's processes sent it, or else the kernel did, for lack of memory."
            )
        what = ("ended by", message_text(failure))
        yield _symptom(view, results, f"dies ({failure.type})", Fix(advice), what)


@check("worker-hang", is_symptom=True)
def worker_hang(evidence: Evidence) -> Iterator[Finding]:
    """A worker makes no progress for --sample-timeout seconds."""
    yield from live.findings(evidence, "worker-hang")
    for view, results, chosen, failure in _groups(evidence, lambda r: r.outcome == "hang"):
        fix = Fix(
            "Give this wait a time-out, or remove it. If the sample is only slow, raise "
            "--sample-timeout."
        )
        if _only_under(view, results) == "fork":
            fix = Fix(
                "It hangs only in forked workers. A fork copies locks as they are, but not the "
                "threads that would release them. Create the lock or pool in the worker, start "
                "other threads after the workers, or spawn the workers.",
                'DataLoader(..., multiprocessing_context="spawn")',
            )
        what = ("waited", f"{failure.message} (stack by {chosen.stack_source})")
        finding = _symptom(view, results, "hangs", fix, what)
        finding.evidence["stack_source"] = chosen.stack_source
        yield finding
