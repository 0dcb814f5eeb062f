"""A crash while Python shuts down, after the script has ended well."""

import sys

import pytest

from .support import FORK_ONLY

JOB = """
import atexit, ctypes
import torch.distributed as dist
from torch import nn

class Last:
    # Lives until the interpreter clears its modules.
    def __init__(self, action):
        self.action = action
    def __del__(self):
        self.action()

def terminate(rank):
    # What a thread of gloo comes to when it asks for the GIL too late.
    torch.last = Last(ctypes.CDLL("libstdc++.so.6")._ZSt9terminatev)

def segfault(rank):
    torch.last = Last(lambda read=ctypes.string_at: read(0))

def segfault_at_exit(rank):
    atexit.register(ctypes.string_at, 0)

def train(rank, ending, is_distributed=True):
    if is_distributed:
        store = dist.FileStore("store", 2)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
    model = nn.Linear(1, 1)
    for step in range(100):
        model(torch.ones(1)).backward()
    ending(rank)

if __name__ == "__main__":
    {start}
"""


def rehearse(job, start, *options):
    return job.script(JOB.format(start=start)).rehearse(*options)


def test_ranks_that_lose_the_race_with_the_shutdown_are_healthy(job):
    result = rehearse(job, "train(int(os.environ['RANK']), terminate)", "--nproc", "2", "-v")
    assert "terminate called without an active exception" in result.stderr
    result.assert_passes()
    result.assert_ran_to_its_end()


def test_the_script_goes_on_after_ranks_that_abort_so(job):
    spawn = "torch.multiprocessing.spawn(train, (terminate,), 2)"
    result = rehearse(job, f"{spawn}; print({{}}['summary'])", "-v")
    assert "terminate called without an active exception" in result.stderr
    (finding,) = result.findings()
    assert finding["title"] == "the job fails with KeyError after its ranks have trained"


@pytest.mark.parametrize("target", ["train.py", "run.sh"])
def test_another_crash_in_the_shutdown_is_a_warning(job, target):
    job.script(JOB.format(start="train(0, segfault, False)"))
    job.write("run.sh", f"set -e\n{sys.executable} train.py\necho done\n")
    result = job.run("rehearse", *FORK_ONLY, target)
    finding = result.finding("late-crash", about="SIGSEGV kills it as Python shuts down")
    assert (finding["severity"], result.alarms()) == ("warning", ["late-crash"])
    assert ("commands after the training" in result.not_examined) == (target == "run.sh")


def test_a_crash_in_an_exit_handler_is_an_error(job):
    result = rehearse(job, "train(0, segfault_at_exit, False)")
    assert result.finding("late-crash", about="SIGSEGV")["severity"] == "error"


def test_a_script_that_does_not_train_is_not_excused(job):
    job.write("prepare.py", JOB.format(start="segfault(0)"), "import torch\n")
    job.script("import subprocess\nsubprocess.run([sys.executable, 'prepare.py'], check=True)")
    assert job.rehearse().finding("script-crash", about="CalledProcessError")["severity"] == "error"
