"""Libraries are imported once for the matrix, and no cell's answer changes for that."""

import pytest

LIBRARIES = "venv/lib/site-packages"


@pytest.fixture(scope="module")
def served(new_job):
    job = new_job()
    job.environment["PYTHONPATH"] = str(job.folder / LIBRARIES)
    job.write(f"{LIBRARIES}/slow_library.py", "import os\nIMPORTED_IN = os.getpid()\n")
    job.write(f"{LIBRARIES}/decoders.py", "KNOWN = {}\n")
    job.write(f"{LIBRARIES}/decoder_plug_in.py", "import decoders\ndecoders.KNOWN['avif'] = 1\n")
    job.write("own_module.py", "import os\nIMPORTED_IN = os.getpid()\n")
    job.script("""
        import decoders, own_module, slow_library

        def is_fresh():
            return get_worker_info() is not None and __name__ == "__mp_main__"

        class Tells(Numbers):
            def __getitem__(self, i):
                if is_fresh() and not i:
                    here = [m.IMPORTED_IN == os.getpid() for m in (own_module, slow_library)]
                    print(f"imported here: {here}")
                return i

        class Decodes(Numbers):
            def __getitem__(self, i):
                return decoders.KNOWN["avif"] + i

        class NotForkSafe(Numbers):
            def __getitem__(self, i):
                assert not is_fresh() or slow_library.IMPORTED_IN == os.getpid()
                return i

        if __name__ == "__main__":
            import decoder_plug_in

            tells = DataLoader(Tells(), 4, num_workers=1)
            tells_too = DataLoader(Tells(8), 4, num_workers=1)
            decodes = DataLoader(Decodes(), 4, num_workers=1)
            not_fork_safe = DataLoader(NotForkSafe(), 4, num_workers=1)
            list(tells)
            torch.multiprocessing.set_start_method("fork")
    """)
    return job.check("--workers", "1", "-v")


def test_only_one_worker_imports_the_libraries_and_each_imports_the_users_modules(served):
    told = [line for line in served.stderr.splitlines() if line.startswith("imported here")]
    assert told == ["imported here: [True, True]", *["imported here: [True, False]"] * 3]


def test_the_script_can_still_choose_its_start_method(served):
    served.assert_ran_to_its_end()


def test_a_library_that_the_main_guard_imports_is_missed_as_under_spawn(served):
    assert served.matrix("decodes") == {
        ("fork", 1): "ok",
        ("spawn", 1): "error",
        ("forkserver", 1): "error",
    }


def test_a_library_that_does_not_bear_our_fork_is_not_the_jobs_fault(served):
    assert served.alarms("not_fork_safe") == []
    assert served.matrix("not_fork_safe")["spawn", 1] == "ok"
    assert "not_fork_safe with forkserver, 1 worker: it fails only in" in served.not_examined


def test_a_rehearsal_trains_before_the_other_cells_and_knows_when_the_data_is_gone(job):
    result = job.script("""
        import tempfile

        class OnDisk(Numbers):
            def __init__(self, folder):
                super().__init__()
                self.folder = folder
            def __getitem__(self, i):
                os.stat(self.folder)
                return super().__getitem__(i)

        with tempfile.TemporaryDirectory() as folder:
            on_disk = DataLoader(OnDisk(folder), 4, num_workers=2)
            in_memory = DataLoader(Numbers(), 4, num_workers=2)
            model = torch.nn.Linear(2, 1)
            optimizer = torch.optim.SGD(model.parameters(), 1e-3)
            for batch in [*on_disk, *in_memory]:
                optimizer.zero_grad()
                model(batch).sum().backward()
                optimizer.step()
    """).rehearse()
    result.assert_passes()
    assert result.matrix("on_disk") == {
        ("fork", 2): "ok",
        ("fork", 1): "skipped",
        (None, 0): "skipped",
    }
    assert "had put its data away" in result.not_examined
    result.assert_healthy("in_memory")


def test_a_job_that_spawns_gets_real_workers_for_its_own_cell_and_served_ones_after(job):
    job.environment["PYTHONPATH"] = str(job.folder / LIBRARIES)
    job.write(f"{LIBRARIES}/slow_library.py", "print('importing the library')")
    job.script("""
        import slow_library

        if __name__ == "__main__":
            loader = DataLoader(Numbers(), 4, num_workers=1, multiprocessing_context="spawn")
            model = torch.nn.Linear(2, 1)
            optimizer = torch.optim.SGD(model.parameters(), 1e-3)
            for epoch in range(2):
                for batch in loader:
                    optimizer.zero_grad()
                    model(batch).sum().backward()
                    optimizer.step()
    """)
    result = job.run("rehearse", "-v", "--workers", "1", "train.py")
    result.assert_passes()
    assert result.report["run"]["trained"] == "8 steps in 2 epochs"
    # In the script, the real worker and the fork server.
    assert result.stderr.count("importing the library") == 3


def test_a_library_that_kills_our_server_is_not_the_jobs_fault(job):
    job.environment["PYTHONPATH"] = str(job.folder / LIBRARIES)
    job.write(f"{LIBRARIES}/fussy.py", "import os, sys\nsys.argv[0].endswith('.py') or os._exit(9)")
    result = job.script("""
        import fussy

        if __name__ == "__main__":
            loader = DataLoader(Numbers(), 4, num_workers=2)
    """).check()
    result.assert_passes()
    assert result.matrix("loader")["spawn", 2] == "ok"
    assert "fork server died" in result.not_examined
