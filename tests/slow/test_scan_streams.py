"""How a stream is divided among workers and shards."""

import json
import os

import pytest

from ..processes.test_scan_streams import shards
from ..support import indexes_of


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="one core has nothing to divide")
def test_a_long_stream_is_divided_and_one_workers_fault_does_not_stop_the_other(job):
    endless_alone = "yield from itertools.repeat(1) if worker.num_workers == 1 else ()"
    result = shards(job, ("crash", "1", "1", "x"), first=endless_alone).scan()
    found = {
        finding["check"]: (sample["worker"], sample["worker_position"], sample["files"])
        for finding in result.findings()
        for sample in finding["samples"]
    }
    assert found == {"sample-crash": (0, 2, ["0.txt"]), "sample-error": (1, 5, ["3.txt"])}


def test_a_short_stream_keeps_the_positions_of_a_single_reader(job):
    result = shards(job, ("1", "x", "1", "1")).scan()
    assert indexes_of(result.finding("sample-error")) == [5]


def test_shards_take_a_worker_each(job):
    shards(job)
    parts = [job.root / f"{number}.json" for number in range(3)]
    for number, path in enumerate(parts):
        path.write_text(json.dumps(job.scan("--shard", f"{number}/3").report))
    scanned = [json.loads(path.read_text())["loaders"][0]["scan"]["scanned"] for path in parts]
    assert scanned == [6, 6, 0]
    assert (job.run("report", *parts).status, job.run("report", *parts[1:]).status) == (0, 3)


ROUNDS = """
    import random

    class Rounds(IterableDataset):
        def __init__(self, first, last):
            self.first, self.last = first, last

        def __iter__(self):
            numbers = list(range(self.first, self.last))
            while True:
                random.shuffle(numbers)
                for number in numbers:
                    yield torch.tensor([float(line) for line in open(f"{number}.txt")])

    def batches(first, last):
        yield from DataLoader(Rounds(first, last), 2)

    if __name__ == "__main__":
        for first, last in [(0, 4), (4, 6), (0, 4), (4, 6)]:
            next(batches(first, last))
"""


def test_streams_without_an_end_are_scanned_once_each_until_they_come_round(job):
    for number in range(6):
        job.write(f"{number}.txt", f"{number}\n{'nan' if number == 5 else 1}\n")
    result = job.script(ROUNDS).scan()
    scans = [loader["scan"] for loader in result.report["loaders"]]
    assert [(scan["scanned"], scan["complete"]) for scan in scans] == [(4, True), (2, True)]
    assert "the stream then repeats them" in " ".join(result.stdout.split())
    (finding,) = result.findings("sample-invalid")
    assert [sample["files"] for sample in finding["samples"]] == [["5.txt"]]


@pytest.mark.parametrize(("first", "status", "count"), [("0", 0, 4), ("4 * rank", 3, 8)])
def test_ranks_whose_rounds_are_equal_stand_for_all(job, first, status, count):
    job.script(f"""
        import random

        class Rounds(IterableDataset):
            def __iter__(self):
                numbers = list(range({first}, {first} + 4))
                while True:
                    random.shuffle(numbers)
                    yield from numbers

        torch.distributed.init_process_group("gloo")
        rank = torch.distributed.get_rank()
        next(iter(DataLoader(Rounds(), 2)))
    """)
    result = job.run("scan-dataset", "--", "torchrun", "--nproc-per-node", "4", "train.py")
    assert (result.status, result.report["loaders"][0]["scan"]["scanned"]) == (status, count)
    assert ("ranks that did not run" in result.not_examined) == bool(status)


def test_a_loop_that_counts_its_own_batches_gets_them_all_in_one_run(job):
    job.script("""
        def batches():
            yield from DataLoader(Numbers(400), 2)

        model, stream = torch.nn.Linear(2, 1), batches()
        with torch.no_grad():
            for _ in range(50):
                model(next(stream))
        model(next(stream)).sum().backward()
    """)
    result = job.scan("-v")
    result.assert_passes()
    assert "StopIteration" not in result.stderr
