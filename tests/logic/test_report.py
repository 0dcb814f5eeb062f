"""What the terminal shows, and how options, settings and plug-ins change the verdict."""

import os
import textwrap
from pathlib import Path

import pytest
from rich.cells import cell_len

from .command_line import RELEASED, check, crash, doctor, recorded, run_of

AWKWARD = "[red]x[/red] \x1b[2J " + os.fsdecode(b"caf\xe9") + " 顔の画像" * 12
PLUG_IN = """
    from ddpdoctor.finding import Finding, Fix, check

    @check("tiny-batch")
    def tiny_batch(evidence):
        for loader in evidence.loaders:
            if loader.facts.batch_size == 4:
                yield Finding("note", "batches of four", loader.facts.place, Fix("Raise it."))

    @check("broken")
    def broken(evidence):
        raise KeyError("oops")

    CHECKS = [tiny_batch, broken]
"""


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_users_text_stays_text_within_80_columns():
    answer = check(run_of(crash(AWKWARD)))
    assert "\x1b" not in answer.stdout + answer.stderr
    assert r"[red]x[/red] \x1b[2J caf\xe9" in answer.words
    assert "顔の画像" in answer.stdout
    assert max(map(cell_len, answer.stdout.splitlines())) <= 80


def test_json_has_the_promised_keys_and_keeps_bytes_that_do_not_decode():
    report = check(run_of(crash(AWKWARD)), "--json", "-").report
    assert (report["schema"], report["command"], report["verdict"]) == (1, "check", "fail")
    (finding,) = report["findings"]
    promised = {"check", "severity", "title", "location", "evidence", "samples", "fix", "simulated"}
    assert promised <= finding.keys()
    assert {"summary", "diff", "verified"} <= finding["fix"].keys()
    assert "caf\udce9" in finding["evidence"]["message"]


def test_the_scripts_output_is_shown_only_on_a_crash():
    quiet = check(run_of(output="chatter\n"))
    assert "the script built no DataLoader" in quiet.words and "chatter" not in quiet.words
    assert "chatter" in check(run_of(crash(), output="chatter\n")).stdout


def test_the_terminal_shows_the_source_the_matrix_and_the_verdict():
    lines = doctor("report", RELEASED / "check.json").stdout.splitlines()
    assert any(line.startswith("warning[unpicklable-object]: ") for line in lines)
    assert "  --> train.py:6" in lines
    assert any(line.startswith("    6 | loader = DataLoader(") for line in lines)
    assert ["forkserver", "error"] in map(str.split, lines)
    assert lines[-1] == "pass: 1 warning in train.py"


@pytest.mark.parametrize(
    ("options", "settings", "status", "checks"),
    [
        ([], "", 0, ["unpicklable-object"]),
        (["--fail-on", "warning"], "", 1, ["unpicklable-object"]),
        ([], 'fail-on = "warning"', 1, ["unpicklable-object"]),
        (["--fail-on", "error"], 'fail-on = "warning"', 0, ["unpicklable-object"]),
        (["--fail-on", "warning", "--ignore", "unpicklable-object"], "", 0, []),
    ],
)
def test_fail_on_and_ignore(options, settings, status, checks):
    Path("pyproject.toml").write_text(f"[tool.ddpdoctor]\n{settings}")
    answer = check(recorded("check").evidence, "--json", "-", *options)
    assert (answer.status, answer.checks) == (status, checks)
    assert [cell["outcome"] for cell in answer.report["loaders"][0]["matrix"]].count("ok") == 2


@pytest.mark.parametrize(
    ("script", "line", "settings", "ignored"),
    [
        ("(1 /\n 0)  # ddpdoctor: ignore[script-crash]", 1, b"", True),
        ("# ddpdoctor: ignore[worker-hang, script-crash]\n1 / 0", 2, b"", True),
        ("'# ddpdoctor: ignore[script-crash]' / 0", 1, b"", False),
        *(
            ("1 / 0", 1, '# 设置\r\n[tool.ddpdoctor]\r\nignore = ["script-crash"]'.encode(encoding), True)
            for encoding in ("utf-8", "utf-8-sig", "utf-16", "gb18030")
        ),
    ],
)  # fmt: skip
def test_ignoring(script, line, settings, ignored):
    Path("train.py").write_text(script)
    Path("pyproject.toml").write_bytes(settings)
    answer = check(run_of(crash(line=line)), "--json", "-")
    expected = (3, "script-crash") if ignored else (1, None)
    assert (answer.status, answer.report["run"].get("ignored")) == expected


@pytest.mark.parametrize(
    ("settings", "hint"),
    [
        ('ignore = ["script-crsh"]', "Did you mean script-crash?"),
        ('fail_on = "warning"', "Did you mean fail-on?"),
        ("ignore = 3", "must be a list"),
        ("ignore = [", "not valid TOML"),
    ],
)
def test_misspelt_settings(settings, hint):
    Path("pyproject.toml").write_text(f"[tool.ddpdoctor]\n{settings}")
    answer = check(run_of())
    assert (answer.status, hint in answer.stderr) == (2, True)


def test_a_misspelt_inline_ignore_gets_a_suggestion():
    Path("train.py").write_text("1 / 0  # ddpdoctor: ignore[script-crsh]")
    assert "Did you mean script-crash?" in check(run_of(crash())).words


def test_a_plug_in_is_found_and_its_failure_is_not_the_users(tmp_path, monkeypatch):
    Path("extra_checks.py").write_text(textwrap.dedent(PLUG_IN))
    package = Path("extra-1.dist-info")
    package.mkdir()
    (package / "METADATA").write_text("Name: extra\nVersion: 1\n")
    (package / "entry_points.txt").write_text("[ddpdoctor.checks]\nx = extra_checks:CHECKS\n")
    monkeypatch.syspath_prepend(tmp_path)
    answer = check(recorded("check").evidence, "--json", "-", "--ignore", "unpicklable-object")
    assert answer.checks == ["tiny-batch"]
    assert (answer.status, answer.report["not_examined"][0]["what"]) == (3, "broken")


def test_shell_completion(monkeypatch):
    monkeypatch.setenv("_DDPDOCTOR_COMPLETE", "complete_bash")
    monkeypatch.setenv("COMP_WORDS", "ddpdoctor explain shm")
    monkeypatch.setenv("COMP_CWORD", "2")
    assert doctor().stdout.split() == ["shm-too-small"]
