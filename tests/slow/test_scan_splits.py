"""Overlap across ranks and through Subset, and what only looks like it."""

import pytest

from ..processes.test_scan_splits import STEP


@pytest.mark.parametrize(("seed", "alarms"), [("dist.get_rank()", ["split-overlap"]), ("0", [])])
def test_each_rank_draws_a_split_of_its_own(job, seed, alarms):
    loaders = f"""
    import torch.distributed as dist
    dist.init_process_group("gloo")
    class Noisy(TensorDataset):
        def __getitem__(self, i):
            return [self.tensors[0][i] + torch.rand(1)]
    rows = Noisy(torch.randn(500, 8, generator=torch.Generator().manual_seed(1)))
    train, held_out = random_split(rows, [400, 100], torch.Generator().manual_seed({seed}))
    train_loader = DataLoader(train, 8, sampler=DistributedSampler(train))
    val_loader = DataLoader(held_out, 8)
    """
    result = job.script(loaders + STEP).scan("--nproc", "2")
    assert result.alarms() == alarms
    assert ("Each rank draws its own split" in " ".join(result.stdout.split())) == bool(alarms)


def test_sets_that_share_their_samples_on_purpose_or_only_a_file(job):
    job.write("store.bin", bytes(range(256)) * 40)
    loaders = """
    class Stored(Dataset):
        def __init__(self, start, stop):
            self.rows = range(start, stop)
        def __len__(self):
            return len(self.rows)
        def __getitem__(self, i):
            return [torch.tensor(np.fromfile("store.bin", "u1", 1)) + 0.5 * self.rows[i]]
    train_loader = DataLoader(Stored(0, 100), 8, shuffle=True)
    val_loader = DataLoader(Stored(100, 101), 8)
    eval_on_all = DataLoader(Stored(0, 100), 8)
    eval_on_first = DataLoader(Stored(0, 20), 8)
    """
    result = job.script(loaders + STEP).scan()
    result.assert_passes()
    assert result.findings("split-overlap", "val_loader") == []


def test_validation_data_that_is_built_after_a_look_at_the_training_data(job):
    loaders = """
    rows = torch.randn(300, 200)
    train_loader = DataLoader(TensorDataset(rows[:250]), 10, shuffle=True)
    print(next(iter(train_loader)))
    val_loader = DataLoader(TensorDataset(rows[245:]), 10)
    """
    assert job.script(loaders + STEP).scan().finding("split-overlap")["evidence"]["count"] == 5


def test_further_sources_of_training_data_are_no_validation(job):
    loaders = """
    rows = torch.randn(100, 200)
    sources = [DataLoader(TensorDataset(rows[start : start + 50]), 10) for start in (0, 20, 40)]
    train_loader = sources[0]
    """
    result = job.script(loaders + STEP).scan()
    result.assert_passes()
    assert result.findings("split-overlap") == []
