"""Saved evidence gives the same diagnosis anywhere, and a file that cannot be used says why."""

import json
import linecache
import shutil
from pathlib import Path
from unittest import mock

import pytest

from ddpdoctor import evidence_file
from ddpdoctor.evidence import Sampled, SideRun, Stepped
from ddpdoctor.runner import attach

from .command_line import RELEASED, check, crash, doctor, job_that_gives, recorded, run_of


@pytest.fixture(autouse=True)
def saved(tmp_path, monkeypatch):
    """Where the evidence goes: outside the job's folder, which is the working one."""
    (tmp_path / "job").mkdir()
    monkeypatch.chdir(tmp_path / "job")
    return tmp_path / "evidence.json"


@pytest.fixture
def replay_elsewhere(saved, monkeypatch):
    def replay(*options):
        monkeypatch.chdir(saved.parent)
        shutil.rmtree("job", ignore_errors=True)
        linecache.clearcache()
        return doctor("report", saved, "--json", "-", *options)

    return replay


@pytest.mark.parametrize(
    ("name", "status", "checks"),
    [
        ("check", 0, ["unpicklable-object"]),
        ("rehearse", 1, ["collective-mismatch", "worker-error"]),
        ("shard-0", 1, ["sample-error", "sample-invalid"]),
    ],
)
def test_a_file_of_format_1_opens(name, status, checks):
    path = RELEASED / f"{name}.evidence.json"
    assert json.loads(path.read_text())["evidence_format"] == 1
    answer = doctor("report", path, "--json", "-")
    assert (answer.status, sorted(answer.checks)) == (status, checks)
    assert all(finding["source"] for finding in answer.report["findings"])


def test_records_come_back_as_they_were_and_dumping_changes_none(saved):
    step = Stepped(3)
    step.pid, step.rank, step.attempt, step.time = 7, 1, 2, 0.5
    records = [*recorded("check").records, SideRun("resume", [step])]
    evidence = run_of(*records, crash("caf\udce9"))
    before = repr(evidence.records)
    saved.write_bytes(evidence_file.dump(evidence))
    assert repr(evidence_file.load(saved).records) == before == repr(evidence.records)
    assert evidence.explained == set()


def test_the_replay_needs_none_of_the_users_files(saved, replay_elsewhere):
    Path("train.py").write_text("private = 1\nraise ValueError('boom')\n")
    live = check(run_of(crash(line=2), output="chatter\n"), "--json", "-", "--evidence", saved)
    assert live.report["findings"][0]["source"] == "raise ValueError('boom')"
    assert "private" not in saved.read_text()
    assert replay_elsewhere().report == live.report


def test_the_replay_reads_no_file_that_the_evidence_names(saved):
    check(run_of(crash()), "--evidence", saved)
    Path("train.py").write_text("mine = 1  # ddpdoctor: ignore[script-crash]\n")
    linecache.clearcache()
    (finding,) = doctor("report", saved, "--json", "-").report["findings"]
    assert (finding["check"], finding["source"]) == ("script-crash", None)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("train.py", "1 / 0  # ddpdoctor: ignore[script-crash]"),
        ("pyproject.toml", '[tool.ddpdoctor]\nignore = ["script-crash"]'),
    ],
)
def test_what_the_users_files_ignore_stays_ignored(saved, replay_elsewhere, name, text):
    Path(name).write_text(text)
    live = check(run_of(crash()), "--json", "-", "--evidence", saved)
    assert (live.status, live.report["run"]["ignored"]) == (3, "script-crash")
    assert replay_elsewhere().report == live.report


def test_options_and_settings_of_the_replay(saved, replay_elsewhere):
    evidence = recorded("check").evidence
    check(evidence, "--ignore", "unpicklable-object", "--evidence", saved)
    (saved.parent / "pyproject.toml").write_text('[tool.ddpdoctor]\nfail-on = "warning"')
    plain = replay_elsewhere()
    assert (plain.status, plain.checks) == (0, ["unpicklable-object"])
    assert replay_elsewhere("--fail-on", "warning").status == 1
    assert replay_elsewhere("--ignore", "unpicklable-object").checks == []


def test_require_complete_in_a_replay(saved):
    document = json.loads((RELEASED / "check.evidence.json").read_text())
    document["records"].append({"@type": "NotExamined", "what": "the rest", "why": "no time"})
    saved.write_text(json.dumps(document))
    assert doctor("report", saved).status == 0
    assert doctor("report", saved, "--require-complete").status == 3


def test_fix_saves_the_run_before_any_patch(saved):
    Path("train.py").write_text("raise ValueError('boom')\n")
    with job_that_gives(run_of(crash())):
        assert doctor("fix", "--evidence", saved, "train.py").status == 1
    assert doctor("report", saved, "--json", "-").checks == ["script-crash"]


def test_attach_keeps_what_tells_waiting_from_working(saved, replay_elsewhere):
    Path("train.py").write_text("torch.cuda.synchronize()\n")
    spinning = Sampled(10, 1, "rank", 0, "running", 6.0, 1.0, stack=crash().failure.frames)
    spinning.is_still = spinning.has_device = True
    with mock.patch.object(attach, "sample", return_value=run_of(spinning, command="attach")):
        live = doctor("attach", "10", "--json", "-", "--evidence", saved)
    assert live.checks == ["rank-hang"]
    assert replay_elsewhere().report == live.report


def test_evidence_is_saved_even_if_its_diagnosis_fails(saved):
    failing = mock.patch("ddpdoctor.diagnosis.diagnose", side_effect=KeyError("a bug of ours"))
    with failing, pytest.raises(KeyError):
        check(run_of(crash()), "--evidence", saved)
    assert doctor("report", saved, "--json", "-").checks == ["script-crash"]


def test_a_field_that_is_missing_takes_its_default_and_an_unknown_one_is_passed_over(saved):
    document = json.loads(evidence_file.dump(run_of(crash())))
    (record,) = [entry for entry in document["records"] if entry["@type"] == "Crash"]
    del record["culprits"], record["main"], document["configuration"]
    record["later"] = document["later"] = 1
    saved.write_text(json.dumps(document))
    assert crash() in evidence_file.load(saved).records


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"evidence_format": 1', '"evidence_format": 2', "format 2 It needs a later ddpdoctor"),
        ('"Crash"', '"Meltdown"', "unknown type 'Meltdown' It needs a later ddpdoctor"),
        ("\n]}", "", "is cut off"),
        ('"line": 1', '"line": "one"', "damaged: in a Frame record: Expected `int`"),
        ('"message": "boom",', "", "missing required field `message`"),
        ('"records": [', '"records": [3,', "not a record"),
        ('"origin"', '"other"', "missing required field `origin`"),
        ('"@type": "Machine"', '"@type": "Joined"', "it has no Machine record"),
    ],
)
def test_a_file_that_cannot_be_used(saved, old, new, message):
    saved.write_text(evidence_file.dump(run_of(crash())).decode().replace(old, new))
    answer = doctor("report", saved)
    assert (answer.status, message in answer.words) == (2, True), answer


def test_evidence_is_not_overwritten_by_its_own_report(saved):
    check(run_of(crash()), "--evidence", saved)
    before = saved.read_bytes()
    assert doctor("report", saved, "--json", saved).status == 2
    assert saved.read_bytes() == before
