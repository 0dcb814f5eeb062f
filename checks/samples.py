"""Samples that crash, hang, raise, swallow memory or hold invalid values."""

from __future__ import annotations

import re
import textwrap
from collections import Counter
from collections.abc import Iterator
from typing import Any

from ddpdoctor.evidence.scan import BadSample, Oddity, Sample, ScanEnded
from ddpdoctor.evidence.units import counted
from ddpdoctor.evidence.view import Evidence, LoaderView
from ddpdoctor.finding import Finding, Fix, Severity, check
from ddpdoctor.paths import shown
from ddpdoctor.report import bad_list

from .common import cause_of, failure_evidence, grouped, message_text, stack_details

# A type or shape that more than this share of the samples has is taken to be intended.
_BY_DESIGN = 0.05
_MARKER_SHARE = 0.25
_INDEXES_IN_FIX = 30
_FATAL = {"crash", "hang", "memory"}
_HARMLESS = re.compile(r"iCCP|sRGB profile|is not writable|Palette images with Transparency")


def _order(sample: Sample) -> tuple[int, str]:
    return (sample.index, "") if isinstance(sample.index, int) else (0, str(sample.index))


def _groups(evidence: Evidence, *kinds: str) -> Iterator[tuple[LoaderView, list[BadSample]]]:
    for view in evidence.loaders:
        # A missing set-up explains exceptions, but not a sample that kills or stalls a process.
        if evidence.is_not_set_up(view) and not _FATAL.issuperset(kinds):
            continue
        # sample-invalid reports samples of an odd form, so leave out their collate errors here.
        odd = {
            str(s.index)
            for o in evidence.about(view, Oddity)
            for s in o.samples
            if o.collate == "fails"
        }
        found = [
            bad
            for bad in evidence.bad_samples(view)
            if bad.kind in kinds
            and not bad.failure.attribution
            and not (bad.kind == "collate" and str(bad.sample.index) in odd)
        ]
        found.sort(key=lambda bad: _order(bad.sample))
        for group in grouped(found, _cause).values():
            yield view, group


def _cause(bad: BadSample) -> str:
    failure = bad.failure
    if bad.kind in ("nonfinite", "warning"):
        return bad.detail
    if bad.kind == "label":
        return failure.type
    # Group errors by line alone: truncated, empty and mislabelled images raise different
    # exceptions at one line, and should be one finding.
    return (
        str(failure.place)
        if bad.kind in ("error", "collate", "swallowed") and failure.place
        else cause_of(failure)
    )


def _entry(sample: Sample, **more: Any) -> dict[str, Any]:
    entry = {"index": sample.index, "files": [shown(path) for path in sample.files], **more}
    if sample.inner_dataset:
        entry.update(inner_dataset=sample.inner_dataset, inner_index=sample.inner_index)
    if sample.worker is not None:
        entry.update(worker=sample.worker, worker_position=sample.worker_position)
    return entry


def _leave_out(view: LoaderView, advice: str, samples: list[Sample]) -> Fix:
    indexes = list(dict.fromkeys(s.index for s in samples if isinstance(s.index, int)))
    if view.facts.stream or not view.facts.framework or len(indexes) in (0, view.facts.length):
        return Fix(advice)
    if len(indexes) > _INDEXES_IN_FIX:
        return Fix(f"{advice} {bad_list.LEAVING_OUT.summary}", bad_list.LEAVING_OUT.code)
    bad = "\n".join(
        textwrap.wrap(f"bad = {{{', '.join(map(str, indexes))}}}", 70, subsequent_indent=" " * 7)
    )
    keep = "keep = [i for i in range(len(dataset)) if i not in bad]"
    code = f"{bad}\n{keep}\ndataset = Subset(dataset, keep)"
    return Fix(f"{advice} {bad_list.TO_GO_ON}, leave out of {view.name}'s dataset:", code)


def _finding(
    view: LoaderView,
    severity: Severity,
    verb: tuple[str, str],
    advice: str,
    samples: list[Sample],
    /,
    **rest: Any,
) -> Finding:
    """`verb` is the rest of the title, for one sample and for several."""
    count = rest.pop("count", len({str(sample.index) for sample in samples}))
    noun = "sample" if view.facts.framework else "file"
    title = f"{counted(count, noun)} of {view.name} {verb[count > 1]}"
    place = rest.pop("place", None) or view.facts.dataset_place or view.facts.place
    fix = Fix(advice) if severity == "note" else _leave_out(view, advice, samples)
    finding = Finding(severity, title, place, fix, weight=count, **rest)
    finding.cause = f"{view.facts.key} {title} {place} {samples[0].index}"
    finding.loader = view.name
    finding.samples = finding.samples or [_entry(sample) for sample in samples]
    inner = {str(s.index): s.inner_index for s in samples if s.inner_dataset}
    finding.evidence.update(
        count=count,
        several=f"{noun}s of {view.name} {verb[1]}",
        **({"inner_indexes": inner} if inner else {}),
    )
    if severity == "error" and not any(sample.drawn for sample in samples):
        finding.severity = "note"
        finding.details.append(("sampler", f"{view.facts.sampler} did not ask for these"))
    return finding


def _failing(
    view: LoaderView,
    group: list[BadSample],
    severity: Severity,
    verb: tuple[str, str],
    advice: str,
    **rest: Any,
) -> Finding:
    failure = group[0].failure
    examples = {bad.failure.type: bad.failure for bad in reversed(group)}
    counts = Counter(bad.failure.type for bad in group)
    details = [
        ("cause", message_text(examples[name]) + (f" ({count} of them)" if len(counts) > 1 else ""))
        for name, count in counts.most_common(4)
    ]
    details += stack_details(failure.frames) if view.facts.framework else []
    details += _alone(group) if group[0].kind != "warning" else []
    entries = [_entry(b.sample, error=b.failure.short_headline, repeats=b.repeats) for b in group]
    for entry, bad in zip(entries, group, strict=True):
        entry.update({"after": _entry(bad.after)} if bad.after else {})
    tried = [bad.repeats for bad in group if bad.repeats is not None]
    return _finding(
        view,
        severity,
        verb,
        advice,
        [bad.sample for bad in group],
        place=failure.place,
        details=details,
        samples=entries,
        evidence={**failure_evidence(failure), "repeats": all(tried) if tried else None},
        **rest,
    )


def _alone(group: list[BadSample]) -> list[tuple[str, str]]:
    tried = [bad for bad in group if bad.repeats is not None]
    once = [str(bad.sample.index) for bad in tried if not bad.repeats]
    set_up = [(bad.sample, bad.after) for bad in group if bad.after]
    if set_up:
        return [
            (
                "set up by",
                f"sample {after.index} {', '.join(map(shown, after.files[:2]))}".strip()
                + f": {sample.index} loads alone, and crashes after that one",
            )
            for sample, after in set_up
        ]
    if not tried:
        return []
    if not once:
        return [("alone", "repeats in a fresh process" + (", each time" if len(tried) > 1 else ""))]
    return [
        (
            "alone",
            f"does not repeat for {', '.join(once[:8])}{', ...' if len(once) > 8 else ''}: it "
            "is intermittent, and no single earlier sample was found to set it up",
        )
    ]


def _never_repeats(group: list[BadSample]) -> bool:
    tried = [bad.repeats for bad in group if bad.repeats is not None]
    return bool(tried) and not any(tried)


@check("sample-crash")
def sample_crash(evidence: Evidence) -> Iterator[Finding]:
    """Loading a sample kills the process: a segfault, an abort or an exit."""
    for view, group in _groups(evidence, "crash"):
        how = f"the process ({group[0].failure.type})"
        advice = "Repair or replace the data, or validate it before this call."
        yield _failing(view, group, "error", (f"kills {how}", f"kill {how}"), advice)


@check("sample-hang")
def sample_hang(evidence: Evidence) -> Iterator[Finding]:
    """A sample does not load within --sample-timeout seconds."""
    for view, group in _groups(evidence, "hang"):
        severity: Severity = "warning" if _never_repeats(group) else "error"
        advice = "Bound the wait or loop at this line. If it is only slow, raise --sample-timeout."
        yield _failing(view, group, severity, ("hangs", "hang"), advice)


@check("sample-memory")
def sample_memory(evidence: Evidence) -> Iterator[Finding]:
    """Loading a sample takes more than --max-memory."""
    for view, group in _groups(evidence, "memory"):
        alone = [bad for bad in group if bad.repeats is not False]
        if alone:
            advice = "Check the size that the data declares before allocating for it."
            verb = ("takes runaway memory", "take runaway memory")
            yield _failing(view, alone, "error", verb, advice)
            continue
        yield Finding(
            "warning",
            f"memory builds up from sample to sample of {view.name}",
            view.facts.dataset_place,
            Fix("Bound or remove the cache or list that loading adds to."),
            [("seen", f"{group[0].failure.message}, but no sample does so alone")],
            loader=view.name,
        )


@check("sample-error")
def sample_error(evidence: Evidence) -> Iterator[Finding]:
    """Loading a sample raises an exception, in the dataset or in the collate function."""
    for view, group in _groups(evidence, "error", "collate"):
        types = {bad.failure.type for bad in group}
        name = next(iter(types)) if len(types) == 1 else "errors"
        advice = "Repair or replace the data, or handle this case at this line."
        unlisted = sum(scan.unlisted.get("error", 0) for scan in evidence.about(view, ScanEnded))
        if not view.facts.framework:
            advice = "Fetch or export these files again, or leave them out of the dataset."
        elif len(group) + unlisted == view.facts.length:
            advice = "Every sample fails, so look at the code or the data's root path."
        name += " in the collate function" if group[0].kind == "collate" else ""
        finding = _failing(view, group, "error", (f"raises {name}", f"raise {name}"), advice)
        if unlisted:
            finding.details.append(("and", f"{unlisted:,} more, which are counted but not listed"))
            finding.fix, finding.evidence["unlisted"] = Fix(advice), unlisted
        if "StopIteration" in types:
            finding.details.append(
                ("effect", "a DataLoader takes StopIteration for the end of the epoch")
            )
        yield finding


@check("sample-invalid")
def sample_invalid(evidence: Evidence) -> Iterator[Finding]:
    """A sample is None, holds NaN or Inf, or has a type, rank or shape unlike the rest. Lengths
    that vary by design are no fault. With --num-classes: a label is out of range."""
    for view, group in _groups(evidence, "label"):
        yield _out_of_range(view, group)
    for view, group in _groups(evidence, "nonfinite"):
        yield _non_finite(evidence, view, group)
    # Whether an odd form does harm depends on the collate function, so skip datasets that have
    # no loader yet.
    for view in (view for view in evidence.loaders if not view.facts.is_idle):
        for oddity in evidence.about(view, Oddity):
            severity = _severity(oddity)
            if severity is not None:
                yield _odd(view, oddity, severity)


def _out_of_range(view: LoaderView, group: list[BadSample]) -> Finding:
    path = group[0].failure.type
    found = list(dict.fromkeys(n for bad in group for n in bad.failure.message.split(", ")))
    return _finding(
        view,
        "error",
        (f"has a label out of range in {path}", f"have labels out of range in {path}"),
        "On a GPU the loss answers this with a device-side assert. Map the labels to 0 to N-1; "
        "if the loss ignores this value, name it with --ignore-label.",
        [bad.sample for bad in group],
        details=[("found", ", ".join(found[:12]))],
        samples=[_entry(bad.sample, labels=bad.failure.message) for bad in group],
        evidence={"field": path, "values": found[:100]},
    )


@check("sample-warning")
def sample_warning(evidence: Evidence) -> Iterator[Finding]:
    """A sample loads, but a decoder or `warnings` complains about it; or it fails, and the dataset
    swallows the error and returns something else."""
    for view, group in _groups(evidence, "swallowed"):
        verb = ("fails, and the dataset hides it", "fail, and the dataset hides it")
        advice = "The job trains on something else in their place. Repair or replace the data."
        yield _failing(view, group, "warning", verb, advice)
    for view, group in _groups(evidence, "warning"):
        failure, scans = group[0].failure, evidence.about(view, ScanEnded)
        count = len(group) + sum(scan.unlisted.get(group[0].topic, 0) for scan in scans)
        # A warning that many samples give comes from the code, and one that does not repeat comes
        # from starting a process. Neither points at bad data.
        is_about_code = count > max(_MARKER_SHARE * sum(scan.done for scan in scans), 8)
        is_start_up = all(bad.repeats is False for bad in group if bad.repeats is not None)
        is_harmless = is_about_code or is_start_up or bool(_HARMLESS.search(failure.message))
        what = (
            failure.type if failure.type.endswith(("Image", "Disagree", "Media")) else "a warning"
        )
        advice = (
            "Look at these: a decoder that complains may have filled part of the image with grey."
        )
        if failure.type:
            advice = "Look at these samples, and repair them or the code that warns."
        severity: Severity = "note" if is_harmless and view.facts.framework else "warning"
        finding = _failing(
            view, group, severity, (f"gives {what}", f"give {what}"), advice, count=count
        )
        finding.fix = Fix(advice) if is_harmless else finding.fix
        yield finding


def _non_finite(evidence: Evidence, view: LoaderView, group: list[BadSample]) -> Finding:
    value, path = group[0].failure.type, group[0].failure.message
    scans = evidence.about(view, ScanEnded)
    scanned = sum(scan.done for scan in scans)
    count = len(group) + sum(scan.unlisted.get(group[0].topic, 0) for scan in scans)
    severity: Severity = "error"
    details = []
    if count > max(_MARKER_SHARE * scanned, 8) and scanned:
        severity = "note" if value == "Inf" else "warning"
        details.append(
            ("common", f"so many that {value} may be meant, as a mask or a missing value")
        )
    return _finding(
        view,
        severity,
        (f"has {value} in {path}", f"have {value} in {path}"),
        "One such value spreads through the loss to every weight. Look for a division by zero, "
        "a log of zero or a gap in the data.",
        [bad.sample for bad in group],
        count=count,
        details=details,
        evidence={"field": path, "value": value},
    )


def _severity(oddity: Oddity) -> Severity | None:
    is_rare = oddity.count <= max(1, _BY_DESIGN * oddity.total)
    is_whole_sample = oddity.aspect == "none" and oddity.path == "sample"
    match oddity.collate:
        case "fails":
            return "error"
        case "absorbs" if oddity.aspect != "dtype":
            return "note" if is_whole_sample else None
        case "untried" if is_whole_sample:
            return "warning"
    is_variation = oddity.aspect in ("size", "keys") and oddity.collate == "untried"
    is_empty = "[0]" in oddity.found  # as torch.tensor([]) for an image without boxes
    return "warning" if is_rare and not is_variation and not is_empty else None


def _odd(view: LoaderView, oddity: Oddity, severity: Severity) -> Finding:
    if oddity.aspect == "none":
        where = "" if oddity.path == "sample" else f" in {oddity.path}"
        verb = (f"has None{where}", f"have None{where}") if where else ("is None", "are None")
    else:
        aspect = {"size": "shape", "keys": "set of keys"}.get(oddity.aspect, oddity.aspect)
        verb = (f"has an odd {aspect} in {oddity.path}", f"have an odd {aspect} in {oddity.path}")
    details = [("found", oddity.found), ("usual", oddity.usual)]
    outcome = {"absorbs": "copes with it", "passes": "hands it on to the model"}.get(oddity.collate)
    if oddity.failure is not None:
        outcome = f"fails on it with {oddity.failure.short_headline}"
    if outcome:
        details.append(("collate", f"{view.facts.collate} {outcome}"))
    return _finding(
        view,
        severity,
        verb,
        "Convert it to the usual form in the dataset, or repair the data.",
        oddity.samples,
        count=oddity.count,
        details=details,
        evidence={
            "field": oddity.path,
            "found": oddity.found,
            "usual": oddity.usual,
            "collate": oddity.collate,
        },
    )
