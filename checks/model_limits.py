"""Samples that load well, and that the model cannot take."""

from __future__ import annotations

from collections.abc import Iterator

from ddpdoctor.evidence.extremes import Learnt, Limit
from ddpdoctor.evidence.scan import BadSample, ScanEnded
from ddpdoctor.evidence.view import Evidence, LoaderView
from ddpdoctor.finding import Finding, Fix, Severity
from ddpdoctor.summary import extremes
from ddpdoctor.summary.extremes import Tried

from .common import failure_evidence, message_text, stack_details
from .sample_findings import entry_of, finding_of, groups_of

# What more than this share of the samples has may be meant.
_BY_DESIGN = 0.25
# Retrieval and few-shot learning validate on classes that the model was not trained on.
_OTHER_CLASSES = 0.02
_VALUES_SHOWN = 12
_ADVICE = {
    "length": "Truncate or drop what is longer than that, special tokens included.",
    "index": "On a GPU this is a device-side assert. Map the value into the range, or enlarge the "
    "table, as after adding tokens.",
    "class": "On a GPU this is a device-side assert. Map the labels to 0 to N-1, or to the one "
    "that the loss ignores.",
    "masked": "They teach nothing, and a batch of only such has a loss of NaN. Truncating a long "
    "prompt often cuts its whole answer off.",
}


def findings(evidence: Evidence) -> Iterator[Finding]:
    tried, found = extremes.trials(evidence), list[Finding]()
    for view, group in groups_of(evidence, "limit"):
        own = [
            t
            for t in tried
            if (t.dealt.loader, t.dealt.detail) == (view.facts.key, group[0].detail)
        ]
        trial = max(own, key=lambda t: (t.has_failed, t.ending is not None), default=None)
        taken = [s.index for t in own if t.ending and not t.has_failed for s in t.dealt.samples]
        if trial is not None and trial.has_failed:
            group = [bad for bad in group if bad.sample.index not in taken]
        group = [bad for bad in group if bad.sample.drawn]
        for limit in extremes.limits_of(evidence, view) if group else ():
            if group[0].detail.endswith(f" {limit.identity}"):
                found += filter(None, [_beyond(evidence, view, limit, group, trial)])
    # One wrong token is often a wrong label too.
    by_samples = {(f.loader, f.severity, str(f.samples)): f for f in reversed(found)}
    yield from (f for f in found if any(f is kept for kept in by_samples.values()))
    errors = [finding for finding in found if finding.severity == "error"]
    named = {(f.loader, str(sample["index"])) for f in errors for sample in f.samples}
    views = {view.facts.key: view for view in evidence.loaders}
    for trial in (t for t in tried if t.has_failed and t.dealt.extreme != "suspect"):
        view, samples = views[trial.dealt.loader], trial.dealt.samples
        is_named = any((view.name, str(sample.index)) in named for sample in samples)
        if not (is_named or (trial.dealt.extreme == "first" and errors)):
            yield _breaks_model(view, trial)


def _outcome_text(trial: Tried) -> str:
    assert trial.ending is not None
    if trial.ending.failure is not None:
        return message_text(trial.ending.failure)
    return "the loss is not finite" if trial.has_failed else "the job gets through the step"


def _beyond(
    evidence: Evidence, view: LoaderView, limit: Limit, group: list[BadSample], trial: Tried | None
) -> Finding | None:
    side, scans = group[0].failure.type, evidence.about(view, ScanEnded)
    count = len(group) + sum(scan.unlisted.get(group[0].topic, 0) for scan in scans)
    is_borrowed = any(record.borrowed_from for record in evidence.about(view, Learnt))
    share = count / max(sum(scan.done for scan in scans), 1)
    is_of_other_task = (
        is_borrowed and limit.kind == "class" and share > _OTHER_CLASSES and count > 2
    )
    is_meant = is_of_other_task or (side == "masked" and share > _BY_DESIGN and count > 8)
    if is_of_other_task and share >= 1:
        return None  # data without labels
    severity: Severity = "note" if is_meant else "warning"
    details = [("limit", extremes.range_text(limit)), ("layer", extremes.layer_text(limit))]
    if trial is not None and trial.has_failed:
        severity = "error"
    elif group[0].detail in extremes.passed_anyway(evidence):
        return None
    elif side != "masked" and not limit.is_exact:
        return None  # the job changes some values on the way, and may well change these
    if trial is not None and trial.ending is not None:
        sample = trial.dealt.samples[0].index
        details.append(("tried", f"in a batch with sample {sample}, {_outcome_text(trial)}"))
    else:
        why = "the job may treat them otherwise than its training data" * is_borrowed
        details.append(("not tried", why or "no batch with it could be given to the model"))
    values = sorted({int(bad.failure.message) for bad in group})
    if side != "masked":
        shown = ", ".join(map(str, values[:_VALUES_SHOWN]))
        details.insert(0, ("found", shown + ", ..." * (len(values) > _VALUES_SHOWN)))
    return finding_of(
        view,
        severity,
        _verb(limit, side),
        _ADVICE["masked" if side == "masked" else limit.kind],
        [bad.sample for bad in group],
        count=count,
        place=limit.place,
        details=details,
        samples=[entry_of(bad.sample, value=int(bad.failure.message)) for bad in group],
        evidence={
            "field": limit.field_name,
            "values": values[:100],
            "layer": limit.layer,
            "low": limit.low,
            "high": limit.high,
            "confirmed": severity == "error",
        },
    )


def _verb(limit: Limit, side: str) -> tuple[str, str]:
    field = limit.field_name
    if limit.kind == "length":
        rest = f"too long in {field} for {limit.layer}"
        return f"is {rest}", f"are {rest}"
    if side == "masked":
        rest = f"only masked labels in {field}"
    else:
        noun = "a label" if limit.kind == "class" else "an index"
        rest = f"{noun} {side} the range of {limit.layer} in {field}"
    return f"has {rest}", f"have {rest}"


def _breaks_model(view: LoaderView, trial: Tried) -> Finding:
    dealt, failure = trial.dealt, trial.ending.failure if trial.ending else None
    details = [("tried", _outcome_text(trial)), *stack_details(failure.frames if failure else [])]
    place = (failure.place if failure else None) or view.facts.place
    facts = {
        "batch": dealt.text,
        "confirmed": True,
        **(failure_evidence(failure) if failure else {}),
    }
    if dealt.samples:
        return finding_of(
            view,
            "error",
            ("breaks the training step", "break the training step"),
            "Make the model and the loss take such a sample, or filter all of its kind out: "
            "others that are less extreme may fail too.",
            dealt.samples,
            place=place,
            details=[("which", dealt.text), *details],
            evidence=facts,
        )
    fix = Fix("Correct the batch's padding, or the size of the layer.")
    if dealt.extreme == "last":
        fix = Fix(
            "Drop the short batch, or make the step take any size.",
            "DataLoader(..., drop_last=True)",
        )
        details += [("but", "the job may leave its loop before that")] * (not dealt.is_certain)
    title = f"{view.name} breaks the training step with {dealt.text}"
    severity: Severity = "error" if dealt.is_certain else "warning"
    return Finding(severity, title, place, fix, details, facts, loader=view.name)
