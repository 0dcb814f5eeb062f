"""Bad input gets one clear message and the right exit status."""

import subprocess
import sys

import pytest

from ..support import FORK_ONLY


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-m", "nowhere"], "No module named nowhere"),
        (["train.py:Nmbers"], "It has: Numbers"),
        (["train.py", "--", "--bogus"], "unrecognized arguments: --bogus"),
    ],
)
def test_wrong_use_that_only_the_job_can_tell(job, arguments, message):
    job.write(
        "train.py",
        """
        import argparse
        class Numbers: pass
        argparse.ArgumentParser().parse_args()
        """,
    )
    result = job.run("check", *arguments)
    assert (result.status, result.stdout) == (2, "")
    assert message in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize(
    ("source", "title", "line"),
    [
        ("x = 1\ndef broken(:\n", "SyntaxError", 2),
        ("import no_such_package\n", "No module named 'no_such_package'", 1),
        ("import ctypes\nctypes.string_at(0)\n", "killed by SIGSEGV", 2),
        ("import sys\nsys.exit('no data')\n", "no data", 2),
    ],
)
def test_a_script_that_cannot_run_is_a_finding(job, source, title, line):
    job.write("train.py", source)
    result = job.check()
    finding = result.finding("script-crash")
    assert title in finding["title"]
    assert (result.status, finding["location"]["line"]) == (1, line)


@pytest.mark.parametrize(
    ("source", "why"),
    [
        ("input('go on? ')", "waits for input"),
        ("print('nothing to load')", "built no DataLoader"),
        ("while True: pass", "time limit"),
    ],
)
def test_nothing_examined_is_incomplete(job, source, why):
    job.write("train.py", source)
    result = job.check("--timeout", "3" if "while" in source else "200")
    assert (result.status, result.report["findings"]) == (3, [])
    assert why in result.not_examined


def test_an_empty_dataset_is_no_all_clear(job):
    result = job.script("loader = DataLoader(Numbers(0))").check(*FORK_ONLY)
    assert result.status == 3
    assert "is empty" in result.not_examined


def test_help_does_not_import_torch():
    command = [sys.executable, "-X", "importtime", "-m", "ddpdoctor", "check", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "start method" in done.stdout
    assert " torch" not in done.stderr


def test_a_librarys_own_usage_error_is_a_crash_and_not_wrong_arguments(job):
    job.write("train.py", "class UsageError(Exception): ...\nraise UsageError('no such project')")
    assert job.check().alarms() == ["script-crash"]
