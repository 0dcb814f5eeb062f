"""Merge reports, such as those of a scan's shards, into one."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from .. import verdict
from ..errors import WrongUse
from ..evidence.job import NotExamined
from ..evidence.units import numbered
from ..finding import SEVERITIES, Finding, LoaderSummary, Report
from . import bad_list


def merge(reports: list[Report]) -> Report:
    first = reports[0]
    shards = [report.shard for report in reports if report.shard]
    if len(reports) == 1 and not shards:
        return first
    omissions = [gap for report in reports for gap in report.not_examined]
    loaders = [loader for report in reports for loader in report.loaders]
    if shards:
        omissions = [gap for gap in omissions if not gap.in_other_shards]
        omissions += _missing_shards(reports, shards)
        loaders = _merged_loaders(loaders)
    omissions = list({(gap.what, gap.why): gap for gap in omissions}.values())
    # A shard is incomplete for want of the others; that is settled above.
    verdicts = [r.verdict for r in reports if r.verdict == "fail" or not r.shard]
    guard = {
        "protection": first.guard["protection"],
        "diverted": list(dict.fromkeys(p for report in reports for p in report.guard["diverted"])),
        "written": sorted({p for report in reports for p in report.guard.get("written", ())}),
        "refused": list(
            {str(r): r for report in reports for r in report.guard["refused"]}.values()
        ),
    }
    return Report(
        " + ".join(dict.fromkeys(report.command for report in reports)),
        ", ".join(dict.fromkeys(report.target for report in reports)),
        _merged_findings([finding for report in reports for finding in report.findings]),
        loaders,
        omissions,
        list(dict(line for report in reports for line in report.run).items()),
        guard,
        verdict.gravest([*verdicts, verdict.decide([], omissions, verdict.Policy())]),
        any(report.interrupted for report in reports),
        names_local_files=all(report.names_local_files for report in reports),
        device_memory=max(
            filter(None, (report.device_memory for report in reports)),
            key=lambda forecast: forecast["peak_bytes"],
            default=None,
        ),
        steps=next(filter(None, (report.steps for report in reports)), []),
    )


def _missing_shards(reports: list[Report], shards: list[list[int]]) -> list[NotExamined]:
    scans = {
        (
            report.target,
            report.shard and report.shard[1],
            *((x.name, x.length) for x in report.loaders),
        )
        for report in reports
        if report.loaders
    }
    if len(scans) > 1 or len(shards) < len(reports):
        raise WrongUse("these are not shards of one scan: their targets, datasets or counts differ")
    numbers, count = [number for number, _ in shards], shards[0][1]
    if twice := {number for number in numbers if numbers.count(number) > 1}:
        raise WrongUse(f"there is more than one report of {numbered('shard', twice)}")
    missing = set(range(count)) - set(numbers)
    what = f"{numbered('shard', missing)} of {count}"
    return [NotExamined(what, "no report was given", blocking=True)] if missing else []


def _merged_loaders(loaders: list[LoaderSummary]) -> list[LoaderSummary]:
    merged: dict[tuple[str, str], LoaderSummary] = {}
    for loader in loaders:
        first = merged.setdefault((loader.name, str(loader.place)), loader)
        if first is not loader and first.scan and loader.scan and "scanned" in loader.scan:
            scan = first.scan
            for key in ("scanned", "seconds", "resumed"):
                scan[key] = scan.get(key, 0) + loader.scan[key]
            scan["complete"] = scan["complete"] or scan["scanned"] == scan["total"]
    return list(merged.values())


def _merged_findings(findings: list[Finding]) -> list[Finding]:
    merged: dict[tuple[Any, ...], Finding] = {}
    for finding in findings:
        several = finding.evidence.get("several")
        key = (finding.check, str(finding.place), several or finding.title)
        first = merged.setdefault(key, finding)
        known = {str(sample["index"]) for sample in first.samples}
        more = [sample for sample in finding.samples if str(sample["index"]) not in known]
        if several and more:
            count = first.evidence["count"] + finding.evidence["count"]
            advice = first.fix.summary.partition(f" {bad_list.TO_GO_ON}")[0]
            leaving_out = bad_list.leaving_out_many(advice, first.evidence.get("split_of", ""))
            merged[key] = replace(
                first,
                severity=min(first.severity, finding.severity, key=SEVERITIES.index),
                title=f"{count:,} {several}",
                samples=first.samples + more,
                evidence={**finding.evidence, **first.evidence, "count": count},
                fix=leaving_out if first.fix.code else first.fix,
            )
    return sorted(merged.values(), key=lambda finding: SEVERITIES.index(finding.severity))
