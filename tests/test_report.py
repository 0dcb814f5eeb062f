"""What the report looks like, and how options change the verdict."""

import json

from rich.cells import cell_len

from .support import FORK_ONLY, PATIENCE

AWKWARD = r"""
    import os
    print("chatter")
    raise ValueError("[red]x[/red] \x1b[2J " + os.fsdecode(b"caf\xe9") + " 顔の画像" * 12)
"""


def test_users_text_stays_text_within_80_columns(job):
    job.write("train.py", AWKWARD)
    result = job.check()
    assert "\x1b" not in result.stdout + result.stderr
    assert r"[red]x[/red] \x1b[2J caf\xe9" in " ".join(result.stdout.split())
    assert "顔の画像" in result.stdout
    assert max(map(cell_len, result.stdout.splitlines())) <= 80
    assert "caf\udce9" in result.finding("script-crash")["evidence"]["message"]


def test_the_scripts_output_is_shown_only_on_a_crash_or_with_verbose(job):
    job.write("train.py", "print('chatter')")
    quiet = job.check()
    assert "chatter" not in quiet.stdout + quiet.stderr
    assert "chatter" in job.check("-v").stderr
    job.write("train.py", AWKWARD)
    assert "chatter" in job.check().stdout


def test_json_on_stdout_is_all_that_is_there(job):
    job.write("train.py", AWKWARD)
    with job.start("check", "-v", "--json", "-", "train.py") as doctor:
        report = json.loads(doctor.communicate(timeout=PATIENCE)[0])
    assert (report["schema"], report["command"], report["verdict"]) == (1, "check", "fail")
    promised = {"check", "severity", "title", "location", "evidence", "samples", "fix", "simulated"}
    assert promised <= report["findings"][0].keys()
    assert {"summary", "diff", "verified"} <= report["findings"][0]["fix"].keys()


def test_fail_on_and_ignore(job):
    job.script("loader = DataLoader(Numbers(), collate_fn=lambda rows: rows)")
    options = ("--start-methods", "spawn", "--workers", "0,1", "--fail-on", "warning")
    assert job.check(*options).status == 1
    job.check(*options, "--ignore", "unpicklable-object").assert_passes()


def test_a_plug_in_is_found_and_its_failure_is_not_the_users(job):
    job.write(
        "plug/extra.py",
        """
        from ddpdoctor.finding import Finding, Fix, check

        @check("tiny-batch")
        def tiny_batch(evidence):
            for loader in evidence.loaders:
                if loader.facts.batch_size == 1:
                    yield Finding("note", "batches of one", loader.facts.place, Fix("Raise it."))

        @check("broken")
        def broken(evidence):
            raise KeyError("oops")

        CHECKS = [tiny_batch, broken]
        """,
    )
    job.write("plug/extra-1.dist-info/METADATA", "Name: extra\nVersion: 1\n")
    job.write("plug/extra-1.dist-info/entry_points.txt", "[ddpdoctor.checks]\nx = extra:CHECKS\n")
    job.environment.update(PYTHONPATH=str(job.folder / "plug"), PYTHONDONTWRITEBYTECODE="1")
    job.script("loader = DataLoader(Numbers())")
    with job.start("check", *FORK_ONLY, "--json", "-", "train.py") as doctor:
        report = json.loads(doctor.communicate(timeout=PATIENCE)[0])
    assert [finding["check"] for finding in report["findings"]] == ["tiny-batch"]
    assert (doctor.returncode, report["not_examined"][0]["what"]) == (3, "broken")
