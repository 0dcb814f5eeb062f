"""Faults that raise no error, and healthy loaders that look like them."""

import io
import zipfile

import pytest

from ..support import FORK_ONLY, text_of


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
