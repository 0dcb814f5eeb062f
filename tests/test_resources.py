"""Shared memory, descriptors, memory and CPUs."""

import pytest

from ddpdoctor.runner import machine

from .support import FORK_ONLY, text_of

FRAMES = """
    class Frames(Numbers):
        def __getitem__(self, i):
            return torch.zeros({kibibytes} * 256)

    loader = DataLoader(Frames(400), 4, num_workers=2)
"""


def test_shm_that_runs_out_in_the_trial(job, small_shm):
    result = job.script(FRAMES.format(kibibytes=5000)).run(
        "check", *FORK_ONLY, "train.py", prefix=small_shm
    )
    assert result.alarms() == ["shm-too-small"]
    assert "--shm-size=256m" in result.finding("shm-too-small")["fix"]["code"]


@pytest.mark.parametrize(("ranks", "alarms"), [("1", []), ("8", ["shm-too-small"])])
def test_shm_is_projected_to_the_real_job(job, small_shm, ranks, alarms):
    job.script(FRAMES.format(kibibytes=256))
    line = ("--nproc", "1", "--", "torchrun", "--nproc-per-node", ranks, "train.py")
    result = job.run("check", *FORK_ONLY, *line, prefix=small_shm)
    assert result.alarms() == alarms
    result_text = " ".join(result.stdout.split())
    assert ("x 8 on each node = 40 MiB" in result_text) == bool(alarms)


def test_descriptors(job):
    job.script("""
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (400, 400))

        class Leaks(Numbers):
            kept = []
            def __getitem__(self, i):
                self.kept += [open(__file__)] if get_worker_info() else []
                return i

        class Closes(Numbers):
            def __getitem__(self, i):
                with open(__file__):
                    return torch.ones(1)

        leaks = DataLoader(Leaks(10_000), 8, num_workers=2)
        loose = DataLoader(Numbers(2000), 300, num_workers=2, collate_fn=list)
        healthy = DataLoader(Closes(10_000), 8, num_workers=2)
    """)
    result = job.check(*FORK_ONLY)
    assert result.alarms("leaks") == result.alarms("loose") == ["fd-exhaustion"], result
    kept = result.finding("fd-exhaustion", "leaks")["evidence"]["kept_per_sample"]
    assert kept == pytest.approx(1, abs=0.3)
    assert "300 tensors a batch" in text_of(result.finding("fd-exhaustion", "loose"))
    result.assert_healthy("healthy")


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


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "0::/pod/job\n",
            "sys/fs/cgroup/pod/cpu.max": "50000 100000",
            "sys/fs/cgroup/pod/job/cpu.max": "max 100000",
            "sys/fs/cgroup/pod/job/memory.max": str(1 << 28),
        },
        {
            "proc/self/cgroup": "4:memory:/job\n3:cpu,cpuacct:/job\n",
            "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "50000",
            "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000",
            "sys/fs/cgroup/memory/job/memory.limit_in_bytes": str(1 << 28),
        },
    ],
    ids=["v2", "v1"],
)
def test_cgroup_limits(job, files):
    for name, text in files.items():
        job.write(name, text)
    assert machine.usable_cpus(job.folder)[0] == 1
    assert machine.memory(job.folder)[::2] == (1 << 28, "cgroup limit")
