"""The report as JSON, in the format of docs/report.md."""

from __future__ import annotations

import json
from dataclasses import asdict
from typing import Any

from .. import __version__
from ..evidence.base import Frame
from ..finding import Finding, LoaderSummary, Report
from ..paths import shown

SCHEMA = 1


def render(report: Report) -> bytes:
    document = {
        "schema": SCHEMA,
        "version": __version__,
        "command": report.command,
        "target": report.target,
        "verdict": report.verdict,
        "interrupted": report.interrupted,
        "findings": [_finding(finding) for finding in report.findings],
        "loaders": [_loader(loader) for loader in report.loaders],
        "not_examined": [
            {
                "what": gap.what,
                "why": gap.why,
                "blocking": gap.blocking,
                "in_other_shards": gap.in_other_shards,
            }
            for gap in report.not_examined
        ],
        "run": dict(report.run),
        "guard": report.guard,
        "shard": report.shard,
        "usage": report.usage,
        "collectives": report.collectives,
        "device_memory": report.device_memory,
        "steps": report.steps,
    }
    # An undecodable byte of a file name becomes \udcXX, which is JSON's own escape for it.
    text = json.dumps(document, ensure_ascii=False, indent=2)
    return text.encode("utf-8", "backslashreplace") + b"\n"


def _location(place: Frame | None) -> dict[str, Any] | None:
    return {"file": shown(place.file), "line": place.line} if place else None


def _finding(finding: Finding) -> dict[str, Any]:
    fix = finding.fix
    return {
        "check": finding.check,
        "severity": finding.severity,
        "title": finding.title,
        "location": _location(finding.place),
        "source": finding.source or None,
        "details": [{"label": label, "text": text} for label, text in finding.details],
        "evidence": finding.evidence,
        "samples": finding.samples,
        "fix": {
            "summary": fix.summary,
            "code": fix.code or None,
            "diff": fix.diff or None,
            "verified": fix.verified,
        },
        "simulated": finding.simulated,
    }


def _loader(loader: LoaderSummary) -> dict[str, Any]:
    fields = asdict(loader)
    del fields["place"]
    return {"name": loader.name, "location": _location(loader.place), **fields}
