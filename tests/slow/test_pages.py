"""The examples on the checks' pages do what the pages say."""

import functools

import pytest

from ddpdoctor.diagnosis import load_checks
from ddpdoctor.explain.pages import PREAMBLE

from ..support import FORK_AND_SERVER, FORK_ONLY

CHECKS = {check.name: check for check in load_checks() if check.page.example}
ON_ONE_RANK = (
    "stale-worker-state",
    "stale-gradients",
    "untrained-parameters",
    "trains-in-eval-mode",
)
ON_RANKS = ("missing-set-epoch", "rank-write-race", "unreduced-metric", "unsynced-batchnorm")
SCANNED = ("sample-crash", "sample-error", "sample-invalid", "sample-warning")
CHECKED = (
    *("collate-error", "worker-error", "worker-crash", "shared-handle", "fd-exhaustion"),
    *("duplicate-randomness", "duplicate-samples", "missing-samples", "mutated-dataset"),
    "pinned-device-tensor",
)
TIMED = ("cpu-oversubscribed", "slow-loader")  # apart from any use of the stand-in
# Examples that run to their end can be the modules of one job, which imports torch once.
# The key is the sign of the lines that are left out.
SHARING_A_JOB = {
    "+": (SCANNED, TIMED, CHECKED, ON_ONE_RANK, (*ON_RANKS, "ranks-diverge")),
    "-": (
        SCANNED,
        TIMED,
        (
            *CHECKED,
            "script-crash",
            "worker-memory-growth",
            "device-in-worker",
            "device-in-subprocess",
        ),
        (*ON_ONE_RANK, "loss-not-finite", "late-crash", "device-mismatch"),
        (*ON_RANKS, "unused-parameters", "uneven-batches", "collective-mismatch"),
    ),
}
SHARED = {
    (name, sign): names for sign, jobs in SHARING_A_JOB.items() for names in jobs for name in names
}
ALONE = [(name, sign) for name in CHECKS for sign in "+-" if (name, sign) not in SHARED]
ONE_GROUP = """\
import torch.distributed as dist
dist.init_process_group("gloo")
dist.init_process_group = lambda backend: None
"""


def for_each(examples):
    forms = {"+": "faulty", "-": "repaired"}
    return pytest.mark.parametrize(("name", "left_out"), examples, ids=lambda x: forms.get(x, x))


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


@for_each(ALONE)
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
        line, imports = lines.pop(), "".join(f"import {module_of(name)}\n" for name in names)
        job.write("train.py", imports, ONE_GROUP * ("--nproc" in line))
        return job.run(*line)

    return run


@for_each(SHARED)
def test_example_among_others(run_together, name, left_out):
    names, file = SHARED[name, left_out], f"{module_of(name)}.py"
    result = run_together(names, left_out)
    found = [f["check"] for f in result.findings() if f["location"]["file"] == file]
    if left_out == "+":
        assert found[:1] == [name], result
    else:
        result.assert_passes()
        loading = [each for each in names if "DataLoader(" in CHECKS[each].page.example]
        assert len(result.examined_loaders()) == len(loading), result
        assert result.findings(name) == [], result
