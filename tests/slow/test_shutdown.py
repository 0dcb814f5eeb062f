"""Crashes while Python shuts down, under other ways of starting the job."""

import sys

import pytest

from ..processes.test_shutdown import JOB, rehearse
from ..support import FORK_ONLY


def test_the_script_goes_on_after_ranks_that_abort_so(job):
    spawn = "torch.multiprocessing.spawn(train, (terminate,), 2)"
    result = rehearse(job, f"{spawn}; print({{}}['summary'])", "-v")
    assert "terminate called without an active exception" in result.stderr
    assert [(finding["severity"], finding["title"]) for finding in result.findings()] == [
        ("error", "the job fails with KeyError after its ranks have trained"),
        ("note", "the script ends, and SIGABRT kills it as Python shuts down"),
    ]


@pytest.mark.parametrize("target", ["train.py", "run.sh"])
def test_another_crash_in_the_shutdown_is_a_warning(job, target):
    job.script(JOB.format(start="train(0, segfault, False)"))
    job.write("run.sh", f"set -e\n{sys.executable} train.py\necho done\n")
    result = job.run("rehearse", *FORK_ONLY, target)
    finding = result.finding("late-crash", about="SIGSEGV kills it as Python shuts down")
    assert (finding["severity"], result.alarms()) == ("warning", ["late-crash"])
    assert ("commands after the training" in result.not_examined) == (target == "run.sh")


def test_a_script_that_does_not_train_is_not_excused(job):
    job.write("prepare.py", JOB.format(start="segfault(0)"), "import torch\n")
    job.script("import subprocess\nsubprocess.run([sys.executable, 'prepare.py'], check=True)")
    assert job.rehearse().finding("script-crash", about="CalledProcessError")["severity"] == "error"
