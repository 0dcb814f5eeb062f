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
