"""A crash while Python shuts down, after the script has ended well."""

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
    assert result.finding("late-crash", about="SIGABRT")["severity"] == "note"


def test_a_crash_in_an_exit_handler_is_an_error(job):
    result = rehearse(job, "train(0, segfault_at_exit, False)")
    assert result.finding("late-crash", about="SIGSEGV")["severity"] == "error"
