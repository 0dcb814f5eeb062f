"""Shared memory and descriptors that run out."""

import pytest

from ..support import FORK_ONLY, text_of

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
