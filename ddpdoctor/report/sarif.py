"""The report as SARIF 2.1.0, for code scanning."""

from __future__ import annotations

import json
import os
import re
import zlib
from typing import Any
from urllib.parse import quote

from .. import __version__
from ..evidence.base import Frame
from ..finding import Finding, Report
from ..paths import shown
from . import wording
from .text import harmless

_SCHEMA = "https://json.schemastore.org/sarif-2.1.0.json"
_FILE = re.compile(r"\.(py|sh|sbatch|slurm)\b")


def _message(text: str) -> dict[str, str]:
    """Brackets would make a link, and braces a placeholder."""
    escaped = harmless(text).translate({ord(c): f"\\{c}" for c in "\\[]"})
    return {"text": escaped.replace("{", "{{").replace("}", "}}")}


def _place(finding: Finding, report: Report) -> Frame:
    """Code scanning drops the whole file if one result has no location, so take the nearest."""
    files = [name for sample in finding.samples for name in sample["files"]]
    files += [word.partition(":")[0] for word in report.target.split() if _FILE.search(word)]
    return finding.place or Frame(next(iter(files), report.target or "."), 1, "")


def _result(finding: Finding, report: Report, rules: list[str]) -> dict[str, Any]:
    lines = [f"{label}: {text}" for label, text in wording.finding_lines(finding)]
    lines += filter(None, [f"fix: {finding.fix.summary}", finding.fix.diff or finding.fix.code])
    identity = ascii((finding.check, finding.source or finding.title)).encode()
    result = {
        "ruleId": finding.check,
        "ruleIndex": rules.index(finding.check),
        "level": finding.severity,
        "message": _message("\n".join([finding.title, *lines])),
        "partialFingerprints": {"ddpdoctor/v1": f"{zlib.crc32(identity):08x}"},
        "properties": {"simulated": finding.simulated},
    }
    place = _place(finding, report)
    path = shown(place.file)
    uri = "file://" * os.path.isabs(path) + quote(os.fsencode(path))
    region = {"startLine": max(1, place.line)}
    result["locations"] = [
        {"physicalLocation": {"artifactLocation": {"uri": uri}, "region": region}}
    ]
    return result


def render(report: Report) -> bytes:
    rules = sorted({finding.check for finding in report.findings})
    notes = [
        {
            "level": "error" if gap.blocking else "note",
            "message": _message(f"Not examined: {gap.what}: {gap.why}"),
        }
        for gap in report.not_examined
    ]
    driver = {
        "name": "ddpdoctor",
        "version": __version__,
        "rules": [{"id": rule} for rule in rules],
    }
    invocation = {
        "executionSuccessful": report.verdict != "incomplete" and not report.interrupted,
        "exitCode": report.exit_status,
        "toolExecutionNotifications": notes,
    }
    run = {
        "tool": {"driver": driver},
        "invocations": [invocation],
        "results": [_result(finding, report, rules) for finding in report.findings],
    }
    document = {"$schema": _SCHEMA, "version": "2.1.0", "runs": [run]}
    return json.dumps(document, ensure_ascii=False, indent=2).encode() + b"\n"
