"""What fails only in a fork is not put down to the samples."""

from ..support import indexes_of

_DATASETS = """
        import ctypes, threading
        LOCK, IMPORTED_IN = threading.Lock(), os.getpid()

        class Locking(Numbers):
            def __getitem__(self, i):
                with LOCK:
                    return torch.ones(2)

        class Native(Numbers):
            def __getitem__(self, i):
                if i % 8 == 5 and os.getpid() != IMPORTED_IN:
                    ctypes.string_at(0)
                return torch.ones(2)

        class Corrupt(Numbers):
            def __getitem__(self, i):
                if i == 9:
                    ctypes.string_at(0)
                return torch.ones(2)

        class Client(Numbers):
            def __getitem__(self, i):
                assert os.getpid() == IMPORTED_IN, "used after a fork"
                return torch.ones(2)

        class Remote(IterableDataset):
            def __iter__(self):
                return (Client()[i] for i in range(4))
"""


def test_a_job_that_does_not_fork_gets_no_alarm_and_no_pass(job):
    job.script(f"""{_DATASETS}
        if __name__ == "__main__":
            LOCK.acquire()
            locking = DataLoader(Locking(2), 2, num_workers=1, multiprocessing_context="spawn")
            native, remote = DataLoader(Native(), 2), DataLoader(Remote(), 2)
            for loader in (locking, native, remote):
                list(loader)
    """)
    result = job.scan("--sample-timeout", "1")
    assert (result.status, result.alarms()) == (3, []), result
    for what in ("2 samples of locking", "2 samples of native", "1 sample of remote"):
        assert f"{what}: loading fails in a fork" in result.not_examined


def test_a_bad_sample_is_still_named_and_a_job_that_forks_is_told_why_it_fails(job):
    result = job.script(f"""{_DATASETS}
        if __name__ == "__main__":
            corrupt = DataLoader(Corrupt(), 2)
            client = DataLoader(Client(5000), 2, num_workers=2)
            for loader in (corrupt, client):
                list(loader)
    """).scan()
    assert sorted(result.alarms()) == ["sample-crash", "worker-error"], result
    assert indexes_of(result.finding("sample-crash", "corrupt")) == [9]
    assert "only in forked workers" in result.finding("worker-error")["fix"]["summary"]


def test_a_sample_that_only_a_spawned_worker_can_load_still_fails_a_job_without_workers(job):
    result = job.script("""
        import ctypes
        SETTINGS = {"native": False}

        class Decoded(Numbers):
            def __getitem__(self, i):
                if i == 9 and SETTINGS["native"]:
                    ctypes.string_at(0)
                return torch.ones(2)

        if __name__ == "__main__":
            SETTINGS["native"] = True
            list(DataLoader(Decoded(), 2))
    """).scan()
    assert (result.status, indexes_of(result.finding("worker-crash"))) == (1, [9]), result
