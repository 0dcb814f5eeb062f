"""Try patches in the scratch layer, and keep those that cure and change nothing else."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

from ..evidence.loaders import BatchLoaded
from ..evidence.measures import Inspected
from ..evidence.view import Evidence, LoaderView
from ..finding import Finding, Report
from . import patches
from .editing import NoSafePatch, Project

Files = dict[str, bytes]
# One cure may uncover another fault, which then belongs to the same patch.
_ROUNDS = 3


@dataclass
class Outcome:
    evidence: Evidence
    report: Report

    @property
    def alarms(self) -> dict[tuple[str, str], Finding]:
        return {_identity(f): f for f in self.report.findings if f.severity != "note"}


@dataclass
class Cure:
    findings: list[Finding]
    after: Outcome
    files: Files = field(default_factory=dict)


def _identity(finding: Finding) -> tuple[str, str]:
    return finding.check, finding.title


class Prover:
    def __init__(self, examine: Callable[[Files], Outcome]) -> None:
        self._examine = examine
        self.originals: Files = {}
        self.before = examine({})

    def _edited(self, findings: list[Finding], report: Report, base: Files) -> Files:
        project = Project({**self.originals, **base})
        # The guard goes around whatever the other edits have left.
        for finding in sorted(findings, key=lambda f: f.check == "missing-main-guard"):
            patches.edit(project, finding, report)
        for path, content in project.originals.items():
            self.originals.setdefault(path, content)
        return {**base, **project.result()}

    def _patchable(self, findings: list[Finding], report: Report, base: Files) -> list[Finding]:
        found = []
        for finding in findings:
            try:
                self._edited([finding], report, base)
                found.append(finding)
            except NoSafePatch as why:
                finding.details.append(("no patch", str(why)))
        return found

    def cure(self) -> Cure:
        """All patches together; failing that, as many as hold when added one by one."""
        report = self.before.report
        wanted = self._patchable(list(self.before.alarms.values()), report, {})
        best = Cure([], self.before)
        if len(wanted) > 1 and isinstance(together := self._try(wanted), Cure):
            best, wanted = together, []
        for finding in wanted if not report.interrupted else ():
            result = self._try([*best.findings, finding])
            if isinstance(result, Cure):
                best = result
            else:
                finding.fix.diff = self._diff_of(finding)
                finding.details.append(("not proved", f"a patch was tried, but {result}"))
        for finding in best.findings:
            finding.fix.diff, finding.fix.verified = self._diff_of(finding), True
        return best

    def _diff_of(self, finding: Finding) -> str:
        edited = self._edited([finding], self.before.report, {})
        return patches.readable(self.originals, edited)

    def _try(self, findings: list[Finding]) -> Cure | str:
        """The cure, or what speaks against it."""
        files = self._edited(findings, self.before.report, {})
        for rounds_left in reversed(range(_ROUNDS)):
            after = self._examine(files)
            new = [f for identity, f in after.alarms.items() if identity not in self.before.alarms]
            if not new or not rounds_left or self._patchable(new, after.report, files) != new:
                break
            files = self._edited(new, after.report, files)
        if any(_identity(finding) in after.alarms for finding in findings):
            return "the finding remained"
        if new:
            return f"then {new[0].title}"
        blocked = [[g for g in o.report.not_examined if g.blocking] for o in (self.before, after)]
        if after.report.interrupted or len(blocked[1]) > len(blocked[0]):
            return "the examination was then incomplete"
        is_random = any(finding.check == "duplicate-randomness" for finding in findings)
        return _difference(self.before.evidence, after.evidence, is_random) or Cure(
            findings, after, files
        )


def _first_batches(
    evidence: Evidence, view: LoaderView
) -> dict[tuple[str | None, int], BatchLoaded]:
    found = {}
    for result in (r for r in view.cells if r.outcome == "ok" and r.trial.rank == view.facts.rank):
        batches = [b for b in evidence.during(result.trial, BatchLoaded) if b.worker <= 0]
        if batches:
            found[result.trial.method, result.trial.workers] = batches[0]
    return found


def _difference(before: Evidence, after: Evidence, is_random: bool) -> str:
    for position, old in enumerate(before.loaders):
        namesakes = [view for view in after.loaders if view.name == old.name]
        earlier = sum(view.name == old.name for view in before.loaders[:position])
        if earlier >= len(namesakes):
            return f"{old.name} was then no longer examined"
        new = namesakes[earlier]
        was, now = _first_batches(before, old), _first_batches(after, new)
        if was.keys() - now.keys() or old.facts.length != new.facts.length:
            return f"{old.name} then delivered less"
        if not _are_same(was, now, is_random) or not _same_samples(before, old, after, new):
            return f"the batches of {old.name} were then different"
    return ""


def _are_same(
    was: dict[tuple[str | None, int], BatchLoaded],
    now: dict[tuple[str | None, int], BatchLoaded],
    is_random: bool,
) -> bool:
    """Both runs are seeded alike, so only a loader whose own cells disagree is excused."""
    is_repeatable = len({batch.digest for (_, workers), batch in was.items() if workers}) == 1
    if is_repeatable and not is_random:
        expected = next(batch.digest for (_, workers), batch in was.items() if workers)
        if any(batch.digest != expected for (_, workers), batch in now.items() if workers):
            return False
    return all(batch.form == now[cell].form for cell, batch in was.items())


def _same_samples(before: Evidence, old: LoaderView, after: Evidence, new: LoaderView) -> bool:
    """These were loaded with every generator at one seed."""
    was, now = (
        next((r.fingerprints for r in e.about(v, Inspected) if r.rank == v.facts.rank), [])
        for e, v in ((before, old), (after, new))
    )
    fields = [
        pair
        for a, b in zip(was, now, strict=False)
        for pair in zip(a.fields, b.fields, strict=False)
    ]
    return all(first is None or first == second for first, second in fields)
