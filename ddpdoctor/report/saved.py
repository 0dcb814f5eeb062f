"""Read JSON reports back, and merge those of a scan's shards."""

from __future__ import annotations

import json
import re
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from ..errors import WrongUse
from ..evidence.base import Frame
from ..evidence.scan import ScanEnded
from ..evidence.units import numbered
from ..finding import SEVERITIES, Cell, Finding, Fix, LoaderSummary, Omission, Report
from . import bad_list
from .json_report import SCHEMA


def load(name: str) -> Report:
    try:
        document = json.loads(Path(name).read_bytes())
    except OSError as error:
        raise WrongUse(f"cannot read {name}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise WrongUse(f"{name} is not JSON, or is cut off: {error}") from error
    if not isinstance(document, dict) or "schema" not in document:
        raise WrongUse(f"{name} is not a report of ddpdoctor's")
    if document["schema"] != SCHEMA:
        raise WrongUse(f"{name} has schema {document['schema']!r}", "It needs a later ddpdoctor")
    try:
        return _report(document)
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        raise WrongUse(f"{name} is damaged: it lacks or misstates {error}") from error


def _known(cls: Any, entry: dict[str, Any]) -> dict[str, Any]:
    """A later release may have added keys."""
    return {field.name: entry[field.name] for field in fields(cls) if field.name in entry}


def _place(location: dict[str, Any] | None) -> Frame | None:
    return Frame(str(location["file"]), int(location["line"]), "", True) if location else None


def _finding(entry: dict[str, Any]) -> Finding:
    fix = entry["fix"]
    if entry["severity"] not in SEVERITIES:
        raise ValueError("a severity")
    return Finding(
        entry["severity"],
        str(entry["title"]),
        _place(entry["location"]),
        Fix(str(fix["summary"]), fix["code"] or "", fix["diff"] or "", fix["verified"]),
        [(str(detail["label"]), str(detail["text"])) for detail in entry["details"]],
        dict(entry["evidence"]),
        [{**s, "index": s["index"], "files": list(s["files"])} for s in entry["samples"]],
        entry["simulated"],
        loader=next(iter(entry["evidence"].get("loaders", [])), ""),
        check=str(entry["check"]),
        source=entry["source"] or "",
    )


def _report(document: dict[str, Any]) -> Report:
    loaders = [
        {
            **_known(LoaderSummary, entry),
            "place": _place(entry["location"]),
            "matrix": [Cell(**_known(Cell, cell)) for cell in entry["matrix"]],
        }
        for entry in document["loaders"]
    ]
    if document["verdict"] not in ("pass", "fail", "incomplete"):
        raise ValueError("the verdict")
    parts = {
        **_known(Report, document),
        "findings": [_finding(entry) for entry in document["findings"]],
        "loaders": [LoaderSummary(**loader) for loader in loaders],
        "not_examined": [Omission(**_known(Omission, gap)) for gap in document["not_examined"]],
        "run": list(document["run"].items()),
        "guard": {key: document["guard"][key] for key in ("protection", "diverted", "refused")},
    }
    return Report(**parts)


def merge(reports: list[Report]) -> Report:
    first = reports[0]
    shards = [report.shard for report in reports if report.shard]
    if len(reports) == 1 and not shards:
        return first
    omissions = [gap for report in reports for gap in report.not_examined]
    loaders = [loader for report in reports for loader in report.loaders]
    if shards:
        omissions = [gap for gap in omissions if gap.why != ScanEnded.OTHER_SHARDS]
        omissions += _missing_shards(reports, shards)
        loaders = _merged_loaders(loaders)
    omissions = list({(gap.what, gap.why): gap for gap in omissions}.values())
    # A shard is incomplete for want of the others; that is settled above.
    is_incomplete = any(gap.blocking for gap in omissions) or any(
        report.verdict == "incomplete" and not report.shard for report in reports
    )
    has_failed = any(report.verdict == "fail" for report in reports)
    guard = {
        "protection": first.guard["protection"],
        "diverted": list(dict.fromkeys(p for report in reports for p in report.guard["diverted"])),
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
        "fail" if has_failed else "incomplete" if is_incomplete else "pass",
        any(report.interrupted for report in reports),
    )


def _missing_shards(reports: list[Report], shards: list[list[int]]) -> list[Omission]:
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
    return [Omission(what, "no report was given", blocking=True)] if missing else []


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
            advice = re.split(r" To go on without", first.fix.summary)[0]
            leaving_out = bad_list.LEAVING_OUT
            merged[key] = replace(
                first,
                severity=min(first.severity, finding.severity, key=SEVERITIES.index),
                title=f"{count:,} {several}",
                samples=first.samples + more,
                evidence={**first.evidence, "count": count},
                fix=Fix(f"{advice} {leaving_out.summary}", leaving_out.code)
                if first.fix.code
                else first.fix,
            )
    return sorted(merged.values(), key=lambda finding: SEVERITIES.index(finding.severity))
