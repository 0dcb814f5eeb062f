"""Make one report of the parts of `all`, in which each loader and each cause appears once."""

from __future__ import annotations

from dataclasses import replace

from .. import verdict
from ..evidence.job import NotExamined
from ..evidence.loaders import is_same_loader
from ..finding import SEVERITIES, Finding, LoaderSummary, Report
from . import merging

_NAMES = {"rehearse": "check and rehearse"}
_NO_LOADER = "the job built no DataLoader; to scan a dataset, name it as file.py:name"


def combine(
    parts: list[Report], seconds: list[float], interrupted: bool, policy: verdict.Policy
) -> Report:
    first, last = parts[0], parts[-1]
    whole = replace(merging.merge(parts), command="all", interrupted=interrupted)
    if first is not last:
        whole.findings = _each_cause_once(first.findings, last.findings)
        whole.loaders = _each_loader_once(first.loaders, last.loaders)
        told = {*dict(first.run), "script"}  # a scan stops the script early on purpose
        whole.run = [*first.run, *(line for line in last.run if line[0] not in told)]
        whole.not_examined = _each_gap_once(first.not_examined, last.not_examined)
        whole.usage, whole.collectives = last.usage, first.collectives
    whole.not_examined = [*whole.not_examined, *_unscanned(whole, last)]
    times = [
        f"{_NAMES.get(part.command, part.command)} {took:.0f} s"
        for part, took in zip(parts, seconds, strict=True)
    ]
    whole.run = [("parts", "; ".join(times)), *whole.run]
    whole.verdict = verdict.decide(whole.findings, whole.not_examined, policy)
    return whole


def _unscanned(whole: Report, last: Report) -> list[NotExamined]:
    if last.command == "scan-dataset":
        left = [loader for loader in whole.loaders if loader.scan is None]
        missed = [x for x in left if not any(is_same_loader(x, y) for y in last.loaders)]
        why = "the scan did not come to the line that builds it"
        return [NotExamined(f"all samples of {x.name}", why, blocking=True) for x in missed]
    if whole.loaders:
        why = "it was interrupted" if whole.interrupted else "the time limit was reached"
        return [NotExamined("every sample", f"{why} before the scan began", blocking=True)]
    is_cut_off = any(gap.blocking for gap in whole.not_examined)
    return [NotExamined("every sample", "the job came to no loader" if is_cut_off else _NO_LOADER)]


def _each_cause_once(earlier: list[Finding], scanned: list[Finding]) -> list[Finding]:
    """A scan names all the samples behind what a trial or a step ran into."""
    naming = [s for s in scanned if s.samples and not s.is_symptom]
    kept = [f for f in earlier if not any(_covers(s, f) for s in naming)]
    more = [s for s in scanned if s in naming or not any(_covers(f, s) for f in kept)]
    return sorted([*kept, *more], key=lambda finding: finding.rank)


def _covers(one: Finding, other: Finding) -> bool:
    if SEVERITIES.index(one.severity) > SEVERITIES.index(other.severity):
        return False
    lines = [finding.place and (finding.place.file, finding.place.line) for finding in (one, other)]
    is_here = lines[0] == lines[1] and (bool(lines[0]) or one.loader == other.loader)
    if one.check == other.check:
        return is_here or bool(one.cause and one.cause == other.cause)
    indexes = [sample["index"] for sample in one.samples]
    has_samples_of = bool(other.samples) and all(s["index"] in indexes for s in other.samples)
    has_samples_of &= one.loader == other.loader
    if (one.check, other.check) == ("sample-invalid", "collate-error"):
        return has_samples_of
    return other.is_symptom and (is_here or has_samples_of)


def _each_gap_once(earlier: list[NotExamined], scanned: list[NotExamined]) -> list[NotExamined]:
    def is_told(gap: NotExamined) -> bool:
        return any(
            gap.why == other.why and gap.what in other.what and other.blocking >= gap.blocking
            for other in earlier
        )

    return [gap for gap in earlier if not gap.is_for_scan] + [g for g in scanned if not is_told(g)]


def _each_loader_once(
    tried: list[LoaderSummary], scanned: list[LoaderSummary]
) -> list[LoaderSummary]:
    left, joined = list(scanned), []
    for loader in tried:
        twin = next(
            (x for x in left if is_same_loader(loader, x) and x.length == loader.length), None
        )
        left = [other for other in left if other is not twin]
        # The scan's findings use its own name, which also tells loaders of one name apart.
        joined.append(replace(loader, name=twin.name, scan=twin.scan) if twin else loader)
    return joined + left
