"""Samples that crash, hang, raise, swallow memory or hold invalid values."""

from __future__ import annotations

import re
from collections.abc import Iterator

from ddpdoctor.evidence.scan import HIDDEN_DAMAGE, BadSample, Oddity, ScanEnded
from ddpdoctor.evidence.view import Evidence, LoaderView
from ddpdoctor.finding import Finding, Fix, Severity, check

from . import model_limits
from .sample_findings import entry_of, failing, finding_of, groups_of, with_files_blamed

# A type or shape that more than this share of the samples has is taken to be intended.
_BY_DESIGN = 0.05
_MARKER_SHARE = 0.25
_HARMLESS = re.compile(r"iCCP|sRGB profile|is not writable|Palette images with Transparency")


def _never_repeats(group: list[BadSample]) -> bool:
    tried = [bad.repeats for bad in group if bad.repeats is not None]
    return bool(tried) and not any(tried)


@check("sample-crash")
def sample_crash(evidence: Evidence) -> Iterator[Finding]:
    """Loading a sample kills the process: a segfault, an abort or an exit."""
    for view, group in groups_of(evidence, "crash"):
        how = f"the process ({group[0].failure.type})"
        advice = "Repair or replace the data, or validate it before this call."
        yield failing(view, group, "error", (f"kills {how}", f"kill {how}"), advice)


@check("sample-hang")
def sample_hang(evidence: Evidence) -> Iterator[Finding]:
    """A sample does not load within --sample-timeout seconds."""
    for view, group in groups_of(evidence, "hang"):
        severity: Severity = "warning" if _never_repeats(group) else "error"
        advice = "Bound the wait or loop at this line. If it is only slow, raise --sample-timeout."
        yield failing(view, group, severity, ("hangs", "hang"), advice)


@check("sample-memory")
def sample_memory(evidence: Evidence) -> Iterator[Finding]:
    """Loading a sample takes more than --max-memory."""
    for view, group in groups_of(evidence, "memory"):
        alone = [bad for bad in group if bad.repeats is not False]
        if alone:
            advice = "Check the size that the data declares before allocating for it."
            verb = ("takes runaway memory", "take runaway memory")
            yield failing(view, alone, "error", verb, advice)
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
    for view, group in groups_of(evidence, "error", "collate"):
        types = {bad.failure.type for bad in group}
        name = next(iter(types)) if len(types) == 1 else "errors"
        advice = "Repair or replace the data, or handle this case at this line."
        unlisted = sum(scan.unlisted.get("error", 0) for scan in evidence.about(view, ScanEnded))
        if not view.facts.framework:
            advice = "Fetch or export these files again, or leave them out of the dataset."
        elif len(group) + unlisted == view.facts.length:
            advice = "Every sample fails, so look at the code or the data's root path."
        name += " in the collate function" if group[0].kind == "collate" else ""
        finding = failing(view, group, "error", (f"raises {name}", f"raise {name}"), advice)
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
    that vary by design are no fault. Or it is beyond a limit of the model's: a token or a label
    is out of range, it is longer than the table of positions, all its labels are masked, or the
    model fails on it."""
    yield from model_limits.findings(evidence)
    for view, group in groups_of(evidence, "label"):
        yield _out_of_range(view, group)
    for view, group in groups_of(evidence, "nonfinite"):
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
    return finding_of(
        view,
        "error",
        (f"has a label out of range in {path}", f"have labels out of range in {path}"),
        "On a GPU the loss answers this with a device-side assert. Map the labels to 0 to N-1; "
        "if the loss ignores this value, name it with --ignore-label.",
        [bad.sample for bad in group],
        details=[("found", ", ".join(found[:12]))],
        samples=[entry_of(bad.sample, labels=bad.failure.message) for bad in group],
        evidence={"field": path, "values": found[:100]},
    )


@check("sample-warning")
def sample_warning(evidence: Evidence) -> Iterator[Finding]:
    """A sample loads, but a decoder or `warnings` complains about it, or LOAD_TRUNCATED_IMAGES
    hides that it is damaged; or it fails, and the dataset swallows the error."""
    for view, group in groups_of(evidence, "swallowed"):
        verb = ("fails, and the dataset hides it", "fail, and the dataset hides it")
        advice = "The job trains on something else in their place. Repair or replace the data."
        yield failing(view, group, "warning", verb, advice)
    for view, group in groups_of(evidence, "warning"):
        failure, scans = group[0].failure, evidence.about(view, ScanEnded)
        count = len(group) + sum(scan.unlisted.get(group[0].topic, 0) for scan in scans)
        # A warning that many samples give comes from the code, and one that does not repeat comes
        # from starting a process. Neither points at bad data.
        is_about_code = count > max(_MARKER_SHARE * sum(scan.done for scan in scans), 8)
        is_start_up = all(bad.repeats is False for bad in group if bad.repeats is not None)
        is_harmless = is_about_code or is_start_up or bool(_HARMLESS.search(failure.message))
        is_harmless &= group[0].detail != HIDDEN_DAMAGE
        what = (
            failure.type if failure.type.endswith(("Image", "Disagree", "Media")) else "a warning"
        )
        advice = (
            "Look at these: a decoder that complains may have filled part of the image with grey."
        )
        if failure.type:
            advice = "Look at these samples, and repair them or the code that warns."
        if group[0].detail == HIDDEN_DAMAGE:
            advice = "The job trains on the grey or black rows that fill them up. Fetch them again."
        severity: Severity = "note" if is_harmless and view.facts.framework else "warning"
        verb = (f"gives {what}", f"give {what}")
        if group[0].detail == HIDDEN_DAMAGE:
            verb = ("loads only with its damage hidden", "load only with their damage hidden")
        finding = failing(view, group, severity, verb, advice, count=count)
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
    verb = (f"has {value} in {path}", f"have {value} in {path}")
    finding = finding_of(
        view,
        severity,
        verb,
        "One such value spreads through the loss to every weight. Look for a division by zero, "
        "a log of zero or a gap in the data.",
        [bad.sample for bad in group],
        count=count,
        details=details,
        evidence={"field": path, "value": value},
    )
    return with_files_blamed(finding, view, group, verb)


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
    return finding_of(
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
