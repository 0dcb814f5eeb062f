"""Reports that the first release wrote still open and merge, and damaged ones are named so."""

import json

import pytest

from .command_line import RELEASED, doctor


def merged(*names):
    return doctor("report", "--json", "-", *(RELEASED / f"{name}.json" for name in names))


def omissions(answer):
    return [(entry["what"], entry["why"]) for entry in answer.report["not_examined"]]


def holds(new, old):
    """Whether `new` is `old`, apart from keys that were added."""
    if isinstance(old, dict):
        return all(key in new and holds(new[key], value) for key, value in old.items())
    if isinstance(old, list):
        return len(new) == len(old) and all(map(holds, new, old))
    return new == old


@pytest.mark.parametrize(("name", "status"), [("check", 0), ("rehearse", 1), ("explain", 1)])
def test_a_released_report_opens_with_nothing_lost(name, status):
    answer, old = merged(name), json.loads((RELEASED / f"{name}.json").read_text())
    del old["version"]
    assert old["findings"] and holds(answer.report, old)
    assert answer.status == status


def test_reports_of_several_commands_merge():
    answer = merged("check", "rehearse")
    assert (answer.status, answer.report["command"]) == (1, "check + rehearse")
    assert sorted(answer.checks) == sorted(merged("check").checks + merged("rehearse").checks)


@pytest.mark.parametrize("names", [("shard-0", "shard-1"), ("shard-0.evidence", "shard-1")])
def test_all_shards_make_a_whole_scan(names):
    answer = merged(*names)
    assert (answer.status, omissions(answer)) == (1, [])
    scan = answer.report["loaders"][0]["scan"]
    assert (scan["scanned"], scan["complete"]) == (40, True)
    samples = {f["check"]: [s["index"] for s in f["samples"]] for f in answer.report["findings"]}
    assert samples == {"sample-error": [3, 7, 31], "sample-invalid": [11]}
    assert answer.report["findings"][0]["title"].startswith("3 samples of loader ")


def test_a_missing_shard_is_not_examined():
    assert omissions(merged("shard-0")) == [("shard 1 of 2", "no report was given")]


def test_a_shard_that_was_cut_short_stays_incomplete():
    answer = merged("shard-0", "shard-1-limited")
    assert omissions(answer) == [("35 of 40 samples of loader", "--limit was reached")]
    assert answer.report["loaders"][0]["scan"]["complete"] is False


def test_shards_merge_whatever_their_reports_say_in_words(tmp_path):
    report = json.loads((RELEASED / "shard-1.json").read_text())
    report["not_examined"][0].update(why="another node has them", in_other_shards=True)
    (tmp_path / "reworded.json").write_text(json.dumps(report))
    answer = merged("shard-0", tmp_path / "reworded")
    assert (answer.report["loaders"][0]["scan"]["scanned"], omissions(answer)) == (40, [])


@pytest.mark.parametrize(
    ("names", "message"),
    [(("shard-1", "shard-1"), "more than one report of shard 1"), (("shard-0", "check"), "not shards of one scan")],
)  # fmt: skip
def test_shards_that_do_not_belong_together(names, message):
    answer = merged(*names)
    assert (answer.status, message in answer.words) == (2, True)


def test_keys_of_a_later_release_are_passed_over(tmp_path):
    report = json.loads((RELEASED / "check.json").read_text())
    for part in (report, report["findings"][0], report["loaders"][0]["matrix"][0]):
        part["later"] = 1
    (tmp_path / "later.json").write_text(json.dumps(report))
    assert merged(tmp_path / "later") == merged("check")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("{", "is not JSON"),
        ("[]", "is not a report"),
        ('{"schema": 99}', "later ddpdoctor"),
        ('{"schema": 1}', "damaged"),
        ((RELEASED / "check.json").read_text().replace('"warning"', '"dire"'), "$.findings[0].severity"),
        ((RELEASED / "check.json").read_text().replace('"line": 6', '"line": null'), "location.line"),
    ],
    ids=range(6),
)  # fmt: skip
def test_a_file_that_is_no_report(tmp_path, content, message):
    (tmp_path / "saved.json").write_text(content)
    answer = doctor("report", tmp_path / "saved.json")
    assert (answer.status, message in answer.words) == (2, True)


def test_the_verdict_of_a_saved_report_cannot_be_changed():
    answer = doctor("report", "--fail-on", "warning", RELEASED / "check.json")
    assert (answer.status, "apply to files saved with --evidence" in answer.words) == (2, True)
