"""From findings to a report: merging, ranking, ignoring and the verdict."""

from dataclasses import replace

import pytest

from ddpdoctor import diagnosis
from ddpdoctor.evidence import Frame, NotExamined
from ddpdoctor.finding import Check, Finding, Fix

from .building import Run, installed_checks
from .expecting import blocking
from .records import failure


def finding(title="it is wrong", severity="error", place=None, **fields):
    return Finding(severity, title, place, Fix("Repair it."), **fields)


def check_that_finds(*findings, name="first", is_symptom=False):
    return Check(name, "An invented fault.", lambda evidence: findings, is_symptom)


def titles(report):
    return [found.title for found in report.findings]


@pytest.fixture
def run():
    healthy = Run()
    healthy.loader()
    return healthy


def test_one_cause_is_one_finding_at_its_gravest(run):
    mild = finding("in validation", "warning", loader="val_loader", cause="line 12")
    grave = finding("in training", loader="train_loader", cause="line 12")
    [merged] = run.diagnose([check_that_finds(mild, grave, replace(mild))]).findings
    assert (merged.check, merged.title, merged.severity) == ("first", "in training", "error")
    assert merged.evidence["loaders"] == ["train_loader", "val_loader"]
    assert merged.details == [("also in", "val_loader")]


def test_the_title_serves_where_no_cause_is_given(run):
    assert titles(run.diagnose([check_that_finds(*map(finding, "aab"))])) == ["a", "b"]


def test_a_note_is_not_merged_into_an_alarm(run):
    report = run.diagnose([check_that_finds(finding(severity="note"), finding())])
    assert [found.severity for found in report.findings] == ["error", "note"]


def test_findings_of_two_checks_are_not_merged(run):
    report = run.diagnose([check_that_finds(finding(), name=name) for name in ("first", "second")])
    assert [found.check for found in report.findings] == ["first", "second"]


def test_the_order_is_severity_then_causes_before_symptoms_then_weight(run):
    causes = check_that_finds(
        finding("note", "note", weight=99),
        finding("warning", "warning", weight=50),
        finding("light"),
        finding("heavy", weight=5),
    )
    symptoms = check_that_finds(finding("symptom", weight=9), name="second", is_symptom=True)
    assert titles(run.diagnose([symptoms, causes])) == [
        "heavy",
        "light",
        "symptom",
        "warning",
        "note",
    ]


def test_checks_that_name_causes_run_before_those_of_symptoms():
    are_symptoms = [check.is_symptom for check in installed_checks()]
    assert are_symptoms == sorted(are_symptoms) and len(set(are_symptoms)) == 2


@pytest.mark.parametrize(("explained", "left"), [(7, []), (1, ["worker-error"])])
def test_a_symptom_is_reported_only_for_cells_that_no_cause_explains(explained, left):
    run = Run()
    cells = run.loader().fails(failure()).cells()[:explained]
    cause = check_that_finds(finding(explains=[trial.id for trial in cells]))
    report = run.diagnose([cause, *installed_checks()])
    assert [found.check for found in report.findings] == ["first", *left]


@pytest.mark.parametrize(
    ("severity", "fail_on", "verdict", "status"),
    [
        ("error", "error", "fail", 1),
        ("warning", "error", "pass", 0),
        ("error", "warning", "fail", 1),
        ("warning", "warning", "fail", 1),
        ("note", "warning", "pass", 0),
    ],
)
def test_findings_fail_a_run_from_the_chosen_severity_on(run, severity, fail_on, verdict, status):
    report = run.diagnose([check_that_finds(finding(severity=severity))], fail_on=fail_on)
    assert (len(report.findings), report.verdict, report.exit_status) == (1, verdict, status)


@pytest.mark.parametrize(
    ("is_blocking", "require_complete", "verdict", "status"),
    [(False, False, "pass", 0), (True, False, "incomplete", 3), (False, True, "incomplete", 3)],
)
def test_what_was_not_examined_decides_the_rest(
    run, is_blocking, require_complete, verdict, status
):
    run.add(NotExamined("start method fork", "this system does not have it", is_blocking))
    report = run.diagnose(require_complete=require_complete)
    assert (len(report.not_examined), report.verdict, report.exit_status) == (1, verdict, status)


def test_a_complete_run_passes_where_that_is_required(run):
    assert run.diagnose(require_complete=True).verdict == "pass"


def test_an_error_outweighs_what_was_not_examined(run):
    run.add(NotExamined("the rest", "time ran out", blocking=True))
    assert run.diagnose([check_that_finds(finding())]).verdict == "fail"


def test_an_interrupted_run_keeps_its_findings(run):
    run.end.how = "interrupted"
    report = run.diagnose([check_that_finds(finding())])
    assert (report.verdict, report.exit_status, len(report.findings)) == ("fail", 130, 1)


def test_a_check_that_fails_is_listed_and_the_others_still_run(run):
    broken = Check("broken", "It has a bug.", lambda evidence: [1 / 0])
    report = run.diagnose([broken, check_that_finds(finding(severity="note"))])
    [(what, why)] = blocking(report)
    assert (what, report.verdict, len(report.findings)) == ("broken", "incomplete", 1)
    assert "ZeroDivisionError" in why


def test_an_ignored_check_is_named_and_its_symptom_stays_folded():
    run = Run()
    run.loader().fails(failure("StopIteration", ""))
    report = run.diagnose(ignore=frozenset({"missing-samples"}))
    assert (report.findings, report.verdict) == ([], "pass")
    assert ("ignored", "missing-samples") in report.run


def diagnose_script(run, folder, source, line):
    script = folder / "train.py"
    script.write_text(source)
    found = finding(place=Frame(str(script), line, "<module>", user=True))
    checks = [check_that_finds(found), check_that_finds(name="second")]
    return diagnosis.diagnose(run.evidence(), checks, diagnosis.Policy())


@pytest.mark.parametrize(
    ("source", "line"),
    [
        ("load()  # ddpdoctor: ignore[first]\n", 1),
        ("# ddpdoctor: ignore[second, first]\nload()\n", 2),
        ("load(\n    path,\n)  # ddpdoctor: ignore[first]\n", 2),
    ],
)
def test_a_comment_on_or_above_the_statement_ignores_a_finding(run, tmp_path, source, line):
    report = diagnose_script(run, tmp_path, source, line)
    assert (report.findings, report.verdict) == ([], "pass")
    assert ("ignored", "first") in report.run


@pytest.mark.parametrize(
    ("source", "line"),
    [
        ("load()  # ddpdoctor: ignore[second]\n", 1),
        ("other()  # ddpdoctor: ignore[first]\nload()\n", 2),
        ("for batch in loader:\n    load()  # ddpdoctor: ignore[first]\n", 1),
        ("load('# ddpdoctor: ignore[first]')\n", 1),
    ],
)
def test_a_comment_about_something_else_does_not(run, tmp_path, source, line):
    report = diagnose_script(run, tmp_path, source, line)
    assert (report.verdict, report.findings[0].source) == ("fail", source.splitlines()[line - 1])


def test_a_comment_that_names_no_check_is_pointed_out(run, tmp_path):
    [found] = diagnose_script(run, tmp_path, "load()  # ddpdoctor: ignore[frist]\n", 1).findings
    assert "it ignores 'frist', which is no check" in dict(found.details)["comment"]
