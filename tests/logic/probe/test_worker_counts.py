"""How many workers a small machine runs."""

from types import SimpleNamespace

import pytest


@pytest.mark.parametrize(
    ("cpus", "ranks", "own", "in_training", "most_spawned"),
    [(2, 1, 4, 4, 4), (2, 2, 4, 2, 2), (2, 1, 8, 2, 4), (16, 2, 16, 16, 16), (16, 2, 32, 8, 16)],
)
def test_the_ranks_share_the_cpus(probe, cpus, ranks, own, in_training, most_spawned):
    matrix, probe.plan.cpus, probe.process.world_size = probe["loaders.matrix"], cpus, ranks
    loader = SimpleNamespace(num_workers=own, dataset=[1], collate_fn=None, worker_init_fn=None)
    assert matrix.workers_for_training(SimpleNamespace(loader=loader)) == in_training
    assert matrix._most_for_cpus("spawn") == most_spawned
    assert matrix._most_for_cpus("fork") >= 4
