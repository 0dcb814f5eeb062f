"""Faults that raise no error, and healthy loaders that look like them."""

import io
import zipfile

import pytest

from .support import FORK_ONLY, text_of


@pytest.fixture(scope="module")
def handles(new_job):
    job = new_job()
    job.write("records.bin", bytes(range(256)) * 4096)
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as writer:
        for number in range(16):
            writer.writestr(str(number), bytes(20_000))
    job.write("data.zip", archive.getvalue())
    job.script("""
        import socket, zipfile
        import h5py

        class Seeks(Numbers):
            def __init__(self):
                super().__init__()
                self.store = open("records.bin", "rb")
            def __getitem__(self, i):
                self.store.seek(i * 50_000)
                return len(self.store.read(4))

        class Zipped(Numbers):
            def __init__(self):
                super().__init__()
                self.archive = zipfile.ZipFile("data.zip")
            def __getitem__(self, i):
                return len(self.archive.read(str(i)))

        class Asks(Numbers):
            def __init__(self):
                super().__init__()
                self.server, self.client = socket.socketpair()
                self.server.sendall(bytes(1000))
            def __getitem__(self, i):
                return len(self.client.recv(1))

        class Preads(Seeks):
            def __getitem__(self, i):
                return len(os.pread(self.store.fileno(), 4, i))

        class Table(Numbers):
            def __init__(self):
                super().__init__()
                with h5py.File("table.h5", "w") as table:
                    table["rows"] = np.eye(16)
                self.table = h5py.File("table.h5")
            def __getitem__(self, i):
                return self.table["rows"][i]

        def reopen(_):
            get_worker_info().dataset.store = open("records.bin", "rb")

        seeks = DataLoader(Seeks(), 4, num_workers=2)
        zipped = DataLoader(Zipped(), 4, num_workers=2)
        asks = DataLoader(Asks(), 4, num_workers=2)
        preads = DataLoader(Preads(), 4, num_workers=2)
        table = DataLoader(Table(), 4, num_workers=2)
        reopened = DataLoader(Seeks(), 4, num_workers=2, worker_init_fn=reopen)
    """)
    return job.check(*FORK_ONLY)


@pytest.mark.parametrize(
    ("loader", "what"),
    [
        ("seeks", "dataset.store (records.bin)"),
        ("zipped", "dataset.archive (data.zip)"),
        ("asks", "dataset.client (a socket)"),
    ],
)
def test_shared_handles(handles, loader, what):
    assert handles.alarms(loader) == ["shared-handle"]
    assert handles.finding("shared-handle", loader, about=what)["severity"] == "error"


@pytest.mark.parametrize("loader", ["preads", "table", "reopened"])
def test_handles_whose_position_is_not_shared(handles, loader):
    handles.assert_healthy(loader)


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


@pytest.fixture(scope="module")
def ranked(new_job):
    job = new_job().script("""
        import random
        import torch.distributed as dist

        dist.init_process_group("gloo")
        rank, data = dist.get_rank(), Numbers(101)

        class Listed(Dataset):
            def __init__(self, names):
                self.names = names
            def __len__(self):
                return len(self.names)
            def __getitem__(self, i):
                return len(self.names[i]) + torch.rand(1), self.names[i]

        class Lines(IterableDataset):
            def __init__(self, first, step):
                self.numbers = range(first, 100, step)
            def __iter__(self):
                worker = get_worker_info()
                return iter(self.numbers[worker.id :: worker.num_workers] if worker else self.numbers)

        names = [f"image-{n}" for n in range(100)]
        mixed = Listed(random.Random(rank).sample(names, 100))
        part = random_split(data, [80, 21], torch.Generator().manual_seed(rank))[0]

        whole = DataLoader(Listed(names), 4, shuffle=True)
        seeds = DataLoader(data, 4, sampler=DistributedSampler(data, seed=rank))
        order = DataLoader(mixed, 4, sampler=DistributedSampler(mixed))
        parts = DataLoader(part, 4, sampler=DistributedSampler(part))
        stream = DataLoader(Lines(0, 1), 4)
        padded = DataLoader(data, 4, sampler=DistributedSampler(data))
        inside = DataLoader(Listed(names[rank::2]), 4)
        weighted = DataLoader(data, 4, sampler=WeightedRandomSampler([1] * 101, 101))
        split_stream = DataLoader(Lines(rank, 2), 4)
        val_loader = DataLoader(data, 4)
    """)
    return job.check(*FORK_ONLY, "--nproc", "2", "--world-size", "8")


@pytest.mark.parametrize(
    ("loader", "words"),
    [
        ("whole", "each sample arrives 8 times"),
        ("seeds", "overlap"),
        ("order", "dataset.names is in another order"),
        ("parts", "overlap"),
        ("stream", "do not split the stream"),
    ],
)
def test_ranks_that_get_the_same_samples(ranked, loader, words):
    assert ranked.finding("duplicate-samples", loader, about=words)["severity"] == "error"


@pytest.mark.parametrize("loader", ["padded", "inside", "weighted", "split_stream", "val_loader"])
def test_healthy_shares(ranked, loader):
    ranked.assert_healthy(loader)


def test_validating_everything_on_every_rank_is_a_note(ranked):
    assert ranked.finding("duplicate-samples", "val_loader")["severity"] == "note"


def test_mutated_datasets(job):
    result = job.script("""
        class Stored(Dataset):
            def __init__(self, load):
                self.images, self.load = np.random.rand(20, 3), load
                self.rows = [{"box": [1, 2], "label": 1} for _ in range(20)]
                self.scratch, self.cache, self.calls = np.zeros(3), {}, 0
            def __len__(self):
                return 20
            def __getitem__(self, i):
                return self.load(self, i)

        def shift(data, i):
            image = data.images[i]
            image -= 0.5
            return image

        def pop(data, i):
            return data.rows[i].pop("label")

        def careful(data, i):
            data.calls += 1
            data.scratch[:] = data.cache.setdefault(i, data.images[i] * 2)
            return data.scratch + np.random.default_rng().random()

        shifted = DataLoader(Stored(shift), 4)
        popped = DataLoader(Stored(pop), 4, num_workers=2)
        healthy = DataLoader(Stored(careful), 4)
    """).check(*FORK_ONLY)
    assert result.finding("mutated-dataset", "shifted", "dataset.images")["severity"] == "error"
    popped = result.finding("mutated-dataset", "popped", "dataset.rows")
    assert popped["severity"] == "warning"
    assert "KeyError" in text_of(popped)
    result.assert_healthy("healthy")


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
