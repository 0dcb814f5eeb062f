"""Faults that show when workers are spawned."""

import pytest

from ..support import FORK_AND_SERVER


@pytest.fixture(scope="module")
def holders(new_job):
    job = new_job().script("""
        import ctypes, functools, sqlite3, threading
        import h5py, lmdb

        class Renderer:
            def __init__(self):
                self.lib = ctypes.CDLL(None)

        class Handles(Numbers):
            def __init__(self):
                super().__init__()
                self.renderer = Renderer()
                self.table = h5py.File("table.h5", "w")
                self.store = lmdb.open("store")
                self.guards = {"read": threading.Lock()}
                self.steps = [abs, functools.partial(max, key=lambda x: -x)]

        class Lazy(Numbers):
            lib = None
            def __getitem__(self, i):
                self.lib = self.lib or ctypes.CDLL(None)
                return self.lib.abs(-i)

        class Careful(Numbers):
            def __init__(self):
                super().__init__()
                self.lock = threading.Lock()
            def __getstate__(self):
                return {"count": self.count}

        class Seeded(Numbers):
            def __init__(self):
                super().__init__()
                self.noise = torch.Generator()

        class Leaky(Numbers):
            def __getitem__(self, i):
                return {"x": i, "guard": threading.Lock()}

        def local_dataset():
            class Inner(Numbers):
                pass
            return Inner()

        if __name__ == "__main__":
            handles = DataLoader(Subset(Handles(), range(8)), 4, num_workers=2)
            lazy = DataLoader(Lazy(), 4, num_workers=2)
            careful = DataLoader(Careful(), 4, num_workers=2)
            seeded = DataLoader(Seeded(), 4, num_workers=2)
            local = DataLoader(local_dataset(), 4, num_workers=2, multiprocessing_context="forkserver")
            leaky = DataLoader(Leaky(), 4, num_workers=2, collate_fn=list)
    """)
    return job.check(*FORK_AND_SERVER)


@pytest.mark.parametrize(
    ("path", "line", "advice"),
    [
        ("dataset.dataset.renderer.lib", "self.lib = ctypes.CDLL(None)", "loaded library"),
        ("dataset.dataset.table", 'self.table = h5py.File("table.h5", "w")', "HDF5"),
        ("dataset.dataset.store", 'self.store = lmdb.open("store")', "LMDB"),
        ("dataset.dataset.guards['read']", 'self.guards = {"read": threading.Lock()}', "lock"),
        ("dataset.dataset.steps[1].keywords['key']", "lambda x: -x", "top level"),
    ],
)
def test_every_culprit_is_named_at_once(holders, path, line, advice):
    finding = holders.finding("unpicklable-object", "handles", about=f"{path} ")
    assert finding["severity"] == "warning"
    assert line in finding["source"]
    assert advice in finding["fix"]["summary"]


def test_the_matrix_shows_which_cells_fail(holders):
    assert holders.matrix("handles") == {
        ("fork", 1): "ok",
        ("fork", 2): "ok",
        ("forkserver", 1): "error",
        ("forkserver", 2): "error",
        (None, 0): "ok",
    }


def test_it_is_an_error_under_the_jobs_own_method(holders):
    assert holders.finding("unpicklable-object", "local", about="Inner")["severity"] == "error"
    assert holders.status == 1


def test_an_object_that_pickles_and_then_kills_the_worker(holders):
    assert holders.alarms("seeded") == ["unpicklable-object"]
    assert "dataset.noise" in holders.finding("unpicklable-object", "seeded")["title"]


@pytest.mark.parametrize("loader", ["lazy", "careful"])
def test_handles_that_stay_out_of_the_pickle_are_healthy(holders, loader):
    holders.assert_healthy(loader)


def test_a_sample_that_cannot_return(holders):
    finding = holders.finding("unpicklable-sample", "leaky")
    assert finding["severity"] == "error"
    assert "['guard']" in finding["title"]
    assert holders.alarms("leaky") == ["unpicklable-sample"]


def test_a_guarded_script_passes_the_whole_matrix(job):
    result = job.script("""
        if __name__ == "__main__":
            loader = DataLoader(Numbers(), 4, num_workers=2)
            model = torch.nn.Linear(2, 1)
            for batch in loader:
                model(batch).sum().backward()
                raise AssertionError("check takes no training step")
    """).check()
    result.assert_passes()
    result.assert_healthy("loader")
    assert len(result.matrix("loader")) == 7


def test_the_fork_server_serves_for_spawn_only_where_that_makes_no_difference(job):
    result = job.script("""
        class Stream(IterableDataset):
            def __iter__(self):
                info = get_worker_info()
                return iter(range(info.id, 16, info.num_workers) if info else range(16))

        class Configured(Numbers):
            def __getitem__(self, i):
                return int(os.environ["SET_LATER"]) + i

        if __name__ == "__main__":
            first = DataLoader(Numbers(), 4)
            second = DataLoader(Numbers(8), 4)
            many_files = DataLoader([torch.ones(1) * n for n in range(300)], 4)
            stream = DataLoader(Stream(), 4)
            for loader in (first, second, many_files, stream):
                list(loader)
            os.environ["SET_LATER"] = "1"
            later = DataLoader(Configured(12), 4)
            list(later)
    """).check("--workers", "1")
    spawned = {
        loader["name"]: (cell["outcome"], cell["by_fork_server"])
        for loader in result.report["loaders"]
        for cell in loader["matrix"]
        if cell["start_method"] == "spawn"
    }
    real = dict.fromkeys(("first", "many_files", "stream"), ("ok", False))
    assert spawned == {**real, "second": ("ok", True), "later": ("ok", True)}
    assert "+ forked from a process that had imported" in result.stdout
