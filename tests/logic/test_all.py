"""The parts of `all` become one report, and a pass says what it rests on."""

import pytest

from ddpdoctor import diagnosis, origin
from ddpdoctor.evidence import Accelerator, Evidence, JobEnded, Oddity, Sample
from ddpdoctor.evidence.job import NotExamined, Part
from ddpdoctor.report import opening

from .checks.building import Run, installed_checks, spawned
from .checks.records import DECODING, FOLDER, crash, failure, line
from .command_line import check, doctor


def rehearsal(**facts):
    run = Run("rehearse").trains()
    return run, run.loader(**facts)


def scan(**facts):
    run = Run("scan-dataset")
    return run, run.loader(**facts)


def combined(*runs, **policy):
    parts = [Part(run.command, run.evidence().records, 2.0) for run in runs]
    records = [parts[0].records[0], *parts, JobEnded("done", None, "", [])]
    with origin.replaying(origin.Origin(FOLDER, {})):
        evidence = Evidence("all", "train.py", records)
        return diagnosis.diagnose(evidence, installed_checks(), diagnosis.Policy(**policy))


def blocking(report):
    return [f"{gap.what}: {gap.why}" for gap in report.not_examined if gap.blocking]


def test_a_loader_appears_once_with_its_matrix_and_its_scan():
    report = combined(rehearsal()[0], scan()[0])
    (loader,) = report.loaders
    assert (report.verdict, len(loader.matrix), loader.scan["scanned"]) == ("pass", 7, 64)
    assert dict(report.run)["parts"] == "check and rehearse 2 s; scan-dataset 2 s"


def test_a_scans_samples_take_the_place_of_the_trial_that_met_one_of_them():
    (first, tried), (second, scanned) = rehearsal(), scan()
    tried.fails(failure("OSError", "truncated", at=DECODING), index=3)
    scanned.has_bad_samples("error", failure("OSError", "truncated", at=DECODING), [3, 40])
    (finding,) = combined(first, second).findings
    assert [sample["index"] for sample in finding.samples] == [3, 40]


def test_an_odd_sample_that_breaks_a_batch_is_one_finding():
    def checks_when_it_is(index):
        (first, tried), (second, scanned) = rehearsal(), scan()
        error = failure("TypeError", "None", at=DECODING)
        tried.fails(error, stage="collate", index=[3])
        odd = ("sample", "none", "dict", "None", 1, 64, [Sample(index)], "fails", error)
        second.add(Oddity(scanned.facts.key, *odd))
        return sorted(finding.check for finding in combined(first, second).findings)

    assert checks_when_it_is(3) == ["sample-invalid"]
    assert checks_when_it_is(40) == ["collate-error", "sample-invalid"]


def test_a_worker_that_fails_in_both_parts_is_shown_with_the_whole_matrix():
    (first, tried), (second, scanned) = rehearsal(), scan()
    for loader in (tried, scanned):
        loader.fails(failure("OSError", "closed", at=DECODING), index=3)
    (finding,) = combined(first, second).findings
    assert (finding.check, len(finding.evidence["cells"])) == ("worker-error", 7)


def test_a_crash_that_both_parts_meet_is_one_finding_and_another_is_its_own():
    first, second = Run("rehearse"), Run("scan-dataset")
    for run in (first, second):
        run.loader()
        run.add(crash())
    second.loaders[0].has_bad_samples("error", failure("OSError", "bad", at=DECODING), [3])
    assert [f.check for f in combined(first, second).findings] == ["sample-error", "script-crash"]


def test_it_is_no_pass_if_the_scan_did_not_begin_or_missed_a_loader():
    first, _ = rehearsal()
    assert blocking(combined(first)) == [
        "every sample: the time limit was reached before the scan began"
    ]
    first.loader("late_loader", place=line(77), length=8)
    (gap,) = blocking(combined(first, scan()[0]))
    assert gap.startswith("all samples of late_loader")


def test_a_loader_that_a_trainer_built_at_another_line_for_the_scan_is_the_same():
    report = combined(rehearsal(place=line(77))[0], scan()[0])
    assert (report.verdict, len(report.loaders)) == ("pass", 1)


def test_a_job_without_loaders_passes_on_its_rehearsal_unless_all_is_required():
    run = Run("rehearse").trains()
    report = combined(run)
    assert report.verdict == "pass" and report.not_examined[-1].what == "every sample"
    assert combined(run, require_complete=True).verdict == "incomplete"


def test_what_a_rehearsal_leaves_to_a_scan_is_settled_by_it():
    first, _ = rehearsal()
    first.add(NotExamined("2 samples", "scan-dataset says why", is_for_scan=True))
    assert "2 samples" not in [gap.what for gap in combined(first, scan()[0]).not_examined]


def test_a_gap_of_both_parts_is_listed_once():
    (first, _), (second, _) = rehearsal(), scan()
    first.add(NotExamined("the loss; branches", "made up"))
    second.add(NotExamined("branches", "made up"))
    gaps = combined(first, second).not_examined
    assert [gap.what for gap in gaps if gap.why == "made up"] == ["the loss; branches"]


def test_a_pass_opens_with_what_worked_and_claims_no_start_method_that_failed():
    run = Run().add(Accelerator("cuda", simulated=True, count=2, initialised=False))
    run.loader().fails(failure("OSError", "closed"), spawned)
    said = dict(opening.lines(run.diagnose()))
    assert said["works"].splitlines()[0] == "the first batches of 1 loader, under fork"
    assert "training (rehearse), a real device" in said["not tried"]
    assert opening.lines(run.diagnose(fail_on="warning")) == []


def test_a_note_takes_a_line_unless_it_is_asked_for(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = Run(cpus=1)
    run.loader()
    brief, full = check(run.evidence()), check(run.evidence(), "--notes")
    assert "note[cpu-oversubscribed]: train_loader starts 2 workers" in brief.words
    assert "num_workers=1" not in brief.words and "num_workers=1" in full.words


@pytest.mark.parametrize("command", ["", "all", "check", "attach", "explain", "report", "fix"])
def test_help_shows_no_types(command):
    words = doctor(*command.split(), "--help").words
    assert "--help" in words and "<" not in words
