"""The examples on the checks' pages do what the pages say."""

import functools

import pytest

from ddpdoctor.diagnosis import load_checks
from ddpdoctor.explain.pages import PREAMBLE

from ..support import FORK_AND_SERVER, FORK_ONLY

CHECKS = {check.name: check for check in load_checks() if check.page.example}
# These only build a loader, so they can be the modules of one job, which imports torch once.
SHARING_A_JOB = (
    ("sample-crash", "sample-error", "sample-invalid", "sample-warning"),
    (
        *("collate-error", "worker-error", "worker-crash", "shared-handle", "fd-exhaustion"),
        *("duplicate-randomness", "duplicate-samples", "missing-samples", "mutated-dataset"),
        "pinned-device-tensor",
    ),
    ("cpu-oversubscribed", "slow-loader"),  # apart from any use of the stand-in
)
SHARED = {name: names for names in SHARING_A_JOB for name in names}
BOTH_FORMS = pytest.mark.parametrize("left_out", "+-", ids=["faulty", "repaired"])


def write_example(job, file, check, left_out):
    lines = [line[1:] for line in check.page.example.splitlines() if line[:1] != left_out]
    job.write(file, "\n".join(lines), PREAMBLE)


def module_of(name):
    return name.replace("-", "_")


def command_line(check):
    command, *options = check.page.command.split()
    if command != "scan-dataset":
        options += FORK_AND_SERVER if "__main__" in check.page.example else FORK_ONLY
    if "init_process_group" in check.page.example and check.name != "launch-config":
        options += ["--nproc", "2"]  # spares the run that would find this out
    return (command, *options, "train.py")


@BOTH_FORMS
@pytest.mark.parametrize("name", [name for name in CHECKS if name not in SHARED])
def test_example(job, name, left_out):
    write_example(job, "train.py", CHECKS[name], left_out)
    result = job.run(*command_line(CHECKS[name]))
    if left_out == "+":
        assert result.findings()[0]["check"] == name, result
    else:
        result.assert_passes(may_only_load=True)  # some examples have no model
        assert result.findings(name) == [], result


@pytest.fixture(scope="module")
def run_together(new_job):
    @functools.cache
    def run(names, left_out):
        job = new_job()
        lines = {command_line(CHECKS[name]) for name in names}
        assert len(lines) == 1, "examples that share a job must need the same options"
        for name in names:
            write_example(job, f"{module_of(name)}.py", CHECKS[name], left_out)
        job.write("train.py", "".join(f"import {module_of(name)}\n" for name in names))
        return job.run(*lines.pop())

    return run


@BOTH_FORMS
@pytest.mark.parametrize("name", SHARED)
def test_example_among_others(run_together, name, left_out):
    result, file = run_together(SHARED[name], left_out), f"{module_of(name)}.py"
    found = [f["check"] for f in result.findings() if f["location"]["file"] == file]
    if left_out == "+":
        assert found[:1] == [name], result
    else:
        result.assert_passes()
        assert len(result.examined_loaders()) == len(SHARED[name]), result
        assert result.findings(name) == [], result
