"""From evidence to a report: run the checks, merge and rank their findings, give the verdict."""

from __future__ import annotations

from importlib.metadata import entry_points

from . import ignores, verdict
from .errors import WrongUse
from .evidence.job import NotExamined, Part
from .evidence.view import Evidence
from .finding import Check, Finding, Report
from .paths import source_line
from .report import combining
from .summary import coverage, forecast, goals, learning, rehearsal
from .verdict import Policy as Policy

ENTRY_POINT_GROUP = "ddpdoctor.checks"


def load_checks() -> list[Check]:
    """Ours and anyone else's; named causes before symptoms."""
    checks: list[Check] = []
    points = {
        (point.name != "builtin", point.value): point
        for point in entry_points(group=ENTRY_POINT_GROUP)
    }
    for _, point in sorted(points.items()):
        try:
            checks += point.load()
        except Exception as error:
            raise WrongUse(f"the checks in {point.value} cannot be loaded: {error!r}") from error
    if not checks:
        raise WrongUse(
            "no checks are installed", "Install ddpdoctor with pip; a copy is not enough"
        )
    return sorted(checks, key=lambda check: check.is_symptom)


def diagnose(evidence: Evidence, checks: list[Check], policy: Policy) -> Report:
    if parts := evidence.of(Part):
        views = [Evidence(part.command, evidence.target, part.records) for part in parts]
        reports = [diagnose(view, checks, policy) for view in views]
        interrupted = evidence.end.how == "interrupted"
        return combining.combine(reports, [part.seconds for part in parts], interrupted, policy)
    found, omissions = _run_checks(evidence, checks)
    findings = sorted(_merge(found), key=lambda finding: finding.rank)
    names = [check.name for check in checks]
    ignored = [f for f in findings if f.check in policy.ignore or ignores.is_ignored(f, names)]
    findings = [finding for finding in findings if not any(finding is other for other in ignored)]
    for finding in findings:
        finding.source = source_line(finding.place)
    omissions += goals.gaps(evidence)
    report = Report(
        evidence.command,
        evidence.target,
        findings,
        coverage.loader_summaries(evidence, {t for f in found for t in f.wrong_data}),
        omissions,
        coverage.run_summary(evidence),
        coverage.guard_summary(evidence),
        verdict.decide(findings, omissions, policy),
        interrupted=evidence.end.how == "interrupted",
    )
    report.usage, report.collectives = (
        coverage.usage(evidence),
        rehearsal.collectives(evidence),
    )
    report.device_memory, report.steps = forecast.as_data(evidence), learning.steps(evidence)
    if ignored:
        report.run.append(("ignored", ", ".join(dict.fromkeys(f.check for f in ignored))))
    return report


def _run_checks(evidence: Evidence, checks: list[Check]) -> tuple[list[Finding], list[NotExamined]]:
    findings, omissions = [], []
    for check in checks:
        try:
            found = list(check.run(evidence))
        except Exception as error:
            why = f"the check itself failed ({error!r}); please report this"
            omissions.append(NotExamined(check.name, why, blocking=True))
            continue
        for finding in found:
            finding.check, finding.is_symptom = check.name, check.is_symptom
            evidence.explained.update(finding.explains)
        findings += found
    return findings, omissions


def _merge(findings: list[Finding]) -> list[Finding]:
    """One cause is one finding, however many loaders show it."""
    groups: dict[tuple[str, str, bool], list[Finding]] = {}
    for finding in findings:
        key = (finding.check, finding.cause or finding.title, finding.severity == "note")
        groups.setdefault(key, []).append(finding)
    merged = []
    for group in groups.values():
        first, *rest = sorted(group, key=lambda finding: finding.rank)
        others = list(dict.fromkeys(f.loader for f in rest if f.loader not in ("", first.loader)))
        if first.loader:
            first.evidence["loaders"] = [first.loader, *others]
        if others:
            first.details.append(("also in", ", ".join(others)))
        merged.append(first)
    return merged
