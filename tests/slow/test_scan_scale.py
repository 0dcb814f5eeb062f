"""Scans that are partial, sharded or spread over nodes."""

import json
import sys

import pytest

from ..processes.test_scan_scale import BAD, ROWS, named
from ..support import indexes_of, run_nodes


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


def test_two_nodes_go_on_from_a_saved_state(job):
    job.script(ROWS.format(pause="assert i >= int(os.environ['FROM']) or i % 1000 == 7"))
    state = ["--state", job.root / "state.json"]
    command = [sys.executable, "-m", "ddpdoctor", "scan-dataset", *state, "train.py:data"]
    command += ["--json", job.root / "nodes.json"]
    run_nodes(job, [["env", "FROM=0", *command, "--limit", "1500"]] * 2)
    # The first few are loaded again to be collated with an odd one, which may fail.
    run_nodes(job, [["env", "FROM=1500", *command, "--resume"]] * 2)
    report = json.loads((job.root / "nodes.json").read_text())
    assert indexes_of(report["findings"][0]) == BAD
    scan = report["loaders"][0]["scan"]
    assert (scan["scanned"], scan["resumed"], scan["complete"]) == (3000, 1500, True)


STREAM = """
    class Stream(IterableDataset):
        at = 0
        def __iter__(self):
            for self.at in range(self.at, 300):
                assert self.at >= int(os.environ.get("SKIPPED", 0)), "it was read again"
                i, self.at = self.at, self.at + 1
                yield torch.full((2,), float("nan") if i % 100 == 7 else i + 0.0 + {shift})
    class Stateful(Stream):
        def state_dict(self):
            return {{"at": self.at}}
        def load_state_dict(self, state):
            self.at = state["at"]
    stream, stateful = Stream(), Stateful()
"""


@pytest.mark.parametrize(
    ("name", "shift", "resumed"),
    [("stream", "0", 150), ("stateful", "0", 150), ("stream", "os.getpid()", 0)],
    ids=["passed over", "from its own state", "another stream each time"],
)
def test_a_stream_resumes_if_it_is_the_same(job, name, shift, resumed):
    job.script(STREAM.format(shift=shift))
    assert job.run("scan-dataset", "--limit", "150", f"train.py:{name}").status == 1
    job.environment["SKIPPED"] = "149" if name == "stateful" else "0"
    result = job.run("scan-dataset", "--resume", f"train.py:{name}")
    assert named(result) == {"sample-invalid": [7, 107, 207]}
    scan = result.report["loaders"][0]["scan"]
    assert (scan["scanned"], scan["resumed"], scan["complete"]) == (300, resumed, True)


def test_check_does_not_shuffle_a_huge_dataset(job):
    job.script("loader = DataLoader(Numbers(10**11), 8, shuffle=True)")
    job.check("--workers", "0").assert_passes()
