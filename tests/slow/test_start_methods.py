"""Faults of a whole script that show when workers are spawned."""

import pytest

from ..support import FORK_AND_SERVER, text_of


def test_ranks_made_by_spawn_use_spawn_for_their_loaders(job):
    result = job.script("""
        def rank(number):
            loader = DataLoader(Numbers(), 4, num_workers=1, collate_fn=lambda rows: rows)
            next(iter(loader))

        if __name__ == "__main__":
            torch.multiprocessing.spawn(rank, nprocs=1)
    """).check("--start-methods", "fork,spawn", "--workers", "1")
    finding = result.finding("unpicklable-object")
    assert finding["severity"] == "error"
    assert "works without DDP" in text_of(finding)


def test_missing_main_guard(job):
    result = job.script("""
        loader = DataLoader(Numbers(), 4, num_workers=1)
        for batch in loader:
            pass
    """).check("--start-methods", "fork,spawn", "--workers", "1")
    assert result.alarms() == ["missing-main-guard"]
    assert result.finding("missing-main-guard")["source"] == "for batch in loader:"
    assert result.status == 0


@pytest.mark.parametrize("command", ["scan-dataset", "rehearse"])
def test_missing_main_guard_where_the_job_uses_the_fork_server(job, command):
    job.script("""
        loader = DataLoader(Numbers(), 4, num_workers=1, multiprocessing_context="forkserver")
        for batch in loader:
            pass
    """)
    options = ("--start-methods", "forkserver") * (command == "rehearse")
    result = job.run(command, *options, "train.py")
    assert (result.status, result.alarms()) == (1, ["missing-main-guard"]), result


def test_lost_global_state(job):
    result = job.script("""
        SCALE, CACHE, FIXED = 1, {}, 3

        class Scaled(Numbers):
            def __getitem__(self, i):
                return i * SCALE

        class Caching(Numbers):
            def __getitem__(self, i):
                return CACHE.setdefault(i, i * FIXED)

        if __name__ == "__main__":
            SCALE = 255
            CACHE[0] = 0
            scaled = DataLoader(Scaled(), 4, num_workers=2)
            caching = DataLoader(Caching(), 4, num_workers=2)
    """).check(*FORK_AND_SERVER)
    finding = result.finding("lost-global-state", "scaled")
    assert "SCALE is 255 here, but 1 in the worker" in text_of(finding)
    assert result.matrix("scaled")["forkserver", 2] == "wrong-data"
    result.assert_healthy("caching")


def test_a_cell_that_was_left_out_is_not_called_spared(job):
    result = job.script("""
        loader = DataLoader(
            Numbers(), 4, num_workers=1, collate_fn=int, multiprocessing_context="spawn"
        )
    """).check("--start-methods", "fork")
    assert result.status == 3 and "loader as the job runs it" in result.not_examined, result
    assert "spared" not in result.stdout
