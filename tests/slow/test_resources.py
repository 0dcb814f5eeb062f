"""Shared memory and memory projected to the real job, and slow loaders."""

import pytest

from ddpdoctor.runner import machine

from ..processes.test_resources import FRAMES
from ..support import FORK_ONLY, text_of


@pytest.mark.parametrize(("ranks", "alarms"), [("1", []), ("8", ["shm-too-small"])])
def test_shm_is_projected_to_the_real_job(job, small_shm, ranks, alarms):
    job.script(FRAMES.format(kibibytes=256))
    line = ("--nproc", "1", "--", "torchrun", "--nproc-per-node", ranks, "train.py")
    result = job.run("check", *FORK_ONLY, *line, prefix=small_shm)
    result.assert_examined("loader")
    assert result.alarms() == alarms
    result_text = " ".join(result.stdout.split())
    assert ("x 8 on each node = 40 MiB" in result_text) == bool(alarms)


def test_memory_and_speed(job):
    result = job.script("""
        import threading

        class Indexed(Numbers):
            def __init__(self, index):
                super().__init__()
                self.index = index

        class Caches(Numbers):
            def __init__(self):
                super().__init__(10**7)
                self.cache = {}
            def __getitem__(self, i):
                return self.cache.setdefault(i, np.zeros(10**5))[0]

        class Waits(Numbers):
            def __getitem__(self, i):
                threading.Event().wait(0.1)
                return i

        paths = [f"images/{n:090}.jpg" for n in range(100_000)]
        objects = DataLoader(Indexed(paths), 4, num_workers=64)
        flat = DataLoader(Indexed(np.array(paths, dtype="S")), 4, num_workers=64)
        caches = DataLoader(Caches(), 4, sampler=range(8))
        waits = DataLoader(Waits(), 4, num_workers=1)
    """).check(*FORK_ONLY)
    assert "x 64 workers" in text_of(result.finding("worker-memory-growth", "objects"))
    assert result.alarms("objects") == result.alarms("caches") == ["worker-memory-growth"]
    assert result.alarms("flat") == []
    assert [f["source"] for f in result.findings("slow-loader", "waits")] == [
        "threading.Event().wait(0.1)"
    ]
    assert bool(result.findings("cpu-oversubscribed")) == (machine.usable_cpus()[0] < 64)
