"""Scans that are partial, resumed, sharded or spread over nodes."""

import itertools
import json
import random
import socket
import sys

import psutil
import pytest

from ddpdoctor.evidence.base import Failure
from ddpdoctor.probe.scan.tally import Fault, Tally

from .support import PATIENCE, indexes_of, run_nodes

ROWS = """
    class Rows(Numbers):
        def __getitem__(self, i):
            {pause}
            if i % 1000 == 7:
                raise ValueError(i)
            return torch.ones(3 if i == 2500 else 2)

    data = Rows(3000)
"""
BAD = [7, 1007, 2007]


def named(result):
    return {finding["check"]: indexes_of(finding) for finding in result.findings()}


def test_a_killed_scan_resumes_to_the_same_findings(job):
    state = job.root / "state.json"
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(PATIENCE)
        # Sample 2000 waits until progress has been saved, then says so and never returns.
        job.script(ROWS.format(pause="pause(i)") + f"""
    def pause(i):
        import json, socket, threading
        if i == 2000 and "STOP" in os.environ:
            while not any(s["faults"] for s in json.load(open({str(state)!r}))["scans"].values()):
                threading.Event().wait(0.05)
            socket.create_connection(("127.0.0.1", {listener.getsockname()[1]})).recv(1)
            threading.Event().wait()
""")  # fmt: skip
        job.environment["STOP"] = "1"
        with job.start("scan-dataset", "--state", state, "train.py:data") as doctor:
            listener.accept()[0].close()
            everyone = job.processes()
            doctor.kill()
    psutil.wait_procs(everyone, timeout=30)
    del job.environment["STOP"]
    resumed = job.run("scan-dataset", "--state", state, "--resume", "train.py:data")
    assert named(resumed) == {"sample-error": BAD, "sample-invalid": [2500]}
    assert 0 < resumed.report["loaders"][0]["scan"]["resumed"] < 3000


def test_resuming_refuses_a_changed_dataset_and_a_foreign_file(job):
    for number in range(20):
        job.write(f"texts/{number}.txt", "words")
    job.script("""
        class Texts(Numbers):
            def __getitem__(self, i):
                return open(f"texts/{i}.txt").read()
        data = Texts(20)
    """)
    assert job.run("scan-dataset", "--limit", "10", "train.py:data").status == 3
    job.write("texts/3.txt", "other words")
    changed = job.run("scan-dataset", "--resume", "train.py:data")
    assert (changed.status, "texts/3.txt differs" in changed.stderr) == (2, True), changed
    foreign = job.run("scan-dataset", "--state", "train.py", "train.py:data")
    assert (foreign.status, "is not the state of a scan" in foreign.stderr) == (2, True)


@pytest.mark.parametrize("seed", range(30))
def test_a_tally_that_is_stored_at_any_point_ends_the_same(seed):
    chance = random.Random(seed)
    edges = sorted({0, 500, *chance.sample(range(500), 20)})
    ranges = list(itertools.pairwise(edges))
    chance.shuffle(ranges)

    def scan(tally, parts):
        for start, stop in parts:
            tally.mark_done(start, stop)
            for position in range(start, stop):
                tally.census.add(("Tensor", "f", (2 + (position % 97 == 0),), None, ()), [position])
                if position % 41 == 0:
                    tally.add(Fault(position, "error", Failure("KeyError", str(position)), []))
        return tally

    interrupted = scan(Tally(), ranges[: chance.randrange(len(ranges))])
    resumed = Tally()
    resumed.absorb(json.loads(json.dumps(interrupted.to_json())))
    scan(resumed, resumed.left(500))
    unbroken = scan(Tally(), [(0, 500)])
    assert (resumed.done(), resumed.faults) == (unbroken.done(), unbroken.faults)
    odd = [[o.found.positions for o in tally.census.oddities()] for tally in (resumed, unbroken)]
    assert odd == [[list(range(0, 500, 97))]] * 2


def test_shards_merge_and_a_missing_one_is_noticed(job):
    job.script(ROWS.format(pause=""))
    parts = [job.root / f"shard-{number}.json" for number in range(2)]
    for number, path in enumerate(parts):
        path.write_text(
            json.dumps(job.run("scan-dataset", "--shard", f"{number}/2", "train.py:data").report)
        )
    merged = job.run("report", *parts, "--bad-list", job.root / "bad.tsv")
    assert named(merged) == {"sample-error": BAD, "sample-invalid": [2500]}
    assert merged.finding("sample-error")["title"].startswith("3 samples of data raise")
    assert (merged.report["not_examined"], merged.report["loaders"][0]["scan"]["complete"]) == (
        [],
        True,
    )
    rows = (job.root / "bad.tsv").read_text().splitlines()[1:]
    assert sorted(int(row.split("\t")[0]) for row in rows) == [*BAD, 2500]
    assert "shard 1 of 2" in job.run("report", parts[0]).not_examined
    assert job.run("report", parts[0], parts[0]).status == 2


def test_a_sampled_scan_says_how_partial_it_is(job):
    result = job.script("data = Numbers(3000)").run(
        "scan-dataset", "--sample", "0.1", "train.py:data"
    )
    assert (result.status, "2,700 of 3,000 samples" in result.not_examined) == (3, True)


@pytest.mark.parametrize("loses_a_node", [False, True])
def test_two_nodes_share_a_scan(job, loses_a_node):
    # Node 0 holds its first sample until node 1 has begun; which then dies, or goes on.
    gate = job.root / "gate"
    gate.mkdir()
    job.script(ROWS.format(pause="meet()") + f"""
    def meet():
        import threading
        if os.environ["NODE"] == "1":
            open("{gate}/begun", "w").close()
            threading.Event().wait(None if {loses_a_node} else 0)
        while not os.path.exists("{gate}/begun"):
            threading.Event().wait(0.05)
""")  # fmt: skip
    command = [sys.executable, "-m", "ddpdoctor", "scan-dataset", "--allow-write", gate]
    command += ["--sample-timeout", "200", "--json", job.root / "nodes.json", "train.py:data"]
    killer = f'"$@" & until [ -e {gate}/begun ]; do sleep 0.05; done; kill -9 $!'
    second = ["sh", "-c", killer, "sh"] * loses_a_node
    run_nodes(job, [["env", "NODE=0", *command], [*second, "env", "NODE=1", *command]])
    report = json.loads((job.root / "nodes.json").read_text())
    assert {f["check"]: indexes_of(f) for f in report["findings"]} == {
        "sample-error": BAD,
        "sample-invalid": [2500],
    }
    scan = report["loaders"][0]["scan"]
    assert (scan["scanned"], scan["lost_nodes"]) == (3000, [1] * loses_a_node)
    assert loses_a_node or scan["nodes"] == 2
