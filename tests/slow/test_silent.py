"""Randomness and samples that repeat, and which loaders count as training."""

import pytest

from ..support import FORK_ONLY


@pytest.fixture(scope="module")
def random_loaders(new_job):
    job = new_job().script("""
        import random

        SHARED = np.random.RandomState(0)

        class Noisy(Numbers):
            def __init__(self, draw):
                super().__init__(32)
                self.draw = draw
            def __getitem__(self, i):
                return i + self.draw(i)

        class Owner:
            def __init__(self):
                self.rng = np.random.default_rng()
            def __call__(self, i):
                return self.rng.random(1000 + 997 * i).mean()

        class Late:
            rng = None
            def __call__(self, i):
                self.rng = self.rng or random.Random(3)
                return self.rng.random()

        class ByIndex:
            def __init__(self):
                self.rng = random.Random()
            def __call__(self, i):
                self.rng.seed(i)
                return self.rng.random()

        def from_module(i):
            return SHARED.rand()

        def from_globals(i):
            return np.random.rand() + random.random() + torch.rand(1).item()

        def constant(_):
            np.random.seed(0)

        def by_worker(worker):
            np.random.seed(worker)

        def properly(_):
            get_worker_info().dataset.draw.rng = np.random.default_rng(torch.initial_seed())

        owned = DataLoader(Noisy(Owner()), 4, num_workers=2)
        late = DataLoader(Noisy(Late()), 4, num_workers=2)
        module = DataLoader(Noisy(from_module), 4, num_workers=2)
        seeded = DataLoader(Noisy(from_globals), 4, num_workers=2, worker_init_fn=constant)
        per_worker = DataLoader(Noisy(from_globals), 4, num_workers=2, worker_init_fn=by_worker)
        plain = DataLoader(Noisy(from_globals), 4, num_workers=2)
        by_index = DataLoader(Noisy(ByIndex()), 4, num_workers=2, shuffle=True)
        reseeded = DataLoader(Noisy(Owner()), 4, num_workers=2, worker_init_fn=properly)
        val_loader = DataLoader(Noisy(from_globals), 4, num_workers=2, worker_init_fn=lambda _: random.seed(1))
    """)
    return job.check(*FORK_ONLY)


@pytest.mark.parametrize(
    ("loader", "generator", "across"),
    [
        ("owned", "dataset.draw.rng", ["workers", "epochs"]),
        ("late", "dataset.draw.rng", ["workers", "epochs"]),
        ("module", "SHARED", ["workers", "epochs"]),
        ("seeded", "numpy.random", ["workers", "epochs"]),
        ("per_worker", "numpy.random", ["epochs"]),
    ],
)
def test_duplicate_randomness(random_loaders, loader, generator, across):
    finding = random_loaders.finding("duplicate-randomness", loader)
    assert finding["severity"] == "error"
    assert (finding["evidence"]["generator"], finding["evidence"]["across"]) == (generator, across)


@pytest.mark.parametrize("loader", ["plain", "by_index", "reseeded", "val_loader"])
def test_healthy_randomness(random_loaders, loader):
    random_loaders.assert_healthy(loader)


@pytest.fixture(scope="module")
def streams(new_job):
    job = new_job().script("""
        import itertools, random

        def share():
            worker = get_worker_info()
            return (worker.id, worker.num_workers) if worker else (0, 1)

        class Stream(IterableDataset):
            def __init__(self, make):
                self.make = make
            def __iter__(self):
                return iter(self.make(*share()))

        class Promised(Stream):
            def __len__(self):
                return 100

        class Leaks(Numbers):
            def __getitem__(self, i):
                return next(iter(range(i % 9, 8)))

        def noisy(numbers):
            return (torch.randn(2) / 100 + n for n in numbers)

        unsplit = DataLoader(Stream(lambda w, n: range(60)), 4, num_workers=3)
        augmented = DataLoader(Stream(lambda w, n: noisy(range(60))), 4, num_workers=2)
        endless = DataLoader(Stream(lambda w, n: itertools.count()), 64, num_workers=2)
        long_noisy = DataLoader(Stream(lambda w, n: noisy(itertools.count())), 64, num_workers=2)
        long_split = DataLoader(Stream(lambda w, n: noisy(itertools.count(w, n))), 64, num_workers=2)
        overlapping = DataLoader(Stream(lambda w, n: range(w * 60 // n, min(60, (w + 1) * 60 // n + 5))), 4, num_workers=2)
        lossy = DataLoader(Stream(lambda w, n: range(w * (3 // n) * 20, (w + 1) * (3 // n) * 20)), 4, num_workers=2)
        short = DataLoader(Promised(lambda w, n: range(w, 50, n)), 4, num_workers=2)
        leaks = DataLoader(Leaks(), 4)
        dropped = DataLoader(Numbers(3), 4, drop_last=True)
        split = DataLoader(Stream(lambda w, n: noisy(range(w, 61, n))), 4, num_workers=2, drop_last=True)
        equal = DataLoader(Stream(lambda w, n: [0] * (60 // n)), 4, num_workers=2)
        synthetic = DataLoader(Stream(lambda w, n: torch.randn(60, 2)), 4, num_workers=2)
        one_shard = DataLoader(Stream(lambda w, n: range(0 if w else 60)), 4, num_workers=2)
    """)
    return job.check(*FORK_ONLY)


@pytest.mark.parametrize(
    ("loader", "check", "damage"),
    [
        ("unsplit", "duplicate-samples", "each sample arrives 3 times"),
        ("augmented", "duplicate-samples", "each sample arrives 2 times"),
        ("endless", "duplicate-samples", "each sample arrives 2 times"),
        ("long_noisy", "duplicate-samples", "each sample arrives 2 times"),
        ("overlapping", "duplicate-samples", "5 samples too many"),
        ("lossy", "missing-samples", "leave out 20 of 60"),
        ("short", "missing-samples", "ends after 50 samples"),
        ("leaks", "missing-samples", "StopIteration"),
        ("dropped", "missing-samples", "yields no batch"),
    ],
)
def test_samples_that_come_twice_or_never(streams, loader, check, damage):
    assert streams.alarms(loader) == [check], streams
    assert damage in streams.finding(check, loader)["title"]


@pytest.mark.parametrize("loader", ["split", "long_split", "equal", "synthetic", "one_shard"])
def test_healthy_streams(streams, loader):
    streams.assert_healthy(loader)


def test_a_pass_before_training_is_not_taken_for_training(job):
    job.script("""
        import torch.distributed as dist

        def run_epoch(loader):
            return sum(model(batch).sum().item() for batch in loader)

        dist.init_process_group("gloo")
        model, data = torch.nn.Linear(2, 1), Numbers(64)
        baseline = run_epoch(DataLoader(Numbers(40), 4))
        for_mean = DataLoader(data, 8)
        mean = torch.cat(list(for_mean)).mean()
        unsplit = DataLoader(Numbers(48), 4)
        split = DataLoader(data, 4, sampler=DistributedSampler(data))
        list(unsplit)
        for left, right in zip(unsplit, split):
            model(left + right - mean).sum().backward()
    """)
    result = job.check(*FORK_ONLY, "--nproc", "2")
    assert result.alarms() == result.alarms("unsplit") == ["duplicate-samples"], result


def test_a_loader_whose_batches_are_cached_still_trains(job):
    result = job.script("""
        torch.distributed.init_process_group("gloo")
        loader, val_loader = DataLoader(Numbers(48), 4), DataLoader(Numbers(40), 4)
        cached, held_out = list(loader), list(val_loader)
        torch.nn.Linear(2, 1)(cached[0]).sum().backward()
    """).check(*FORK_ONLY, "--nproc", "2")
    assert result.alarms("loader") == ["duplicate-samples"], result
    assert result.alarms("val_loader") == [], result
