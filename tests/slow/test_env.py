"""ddpdoctor env on several nodes."""

import json
import sys

from ..support import run_nodes


def report_of_nodes(job, programs):
    run_nodes(job, programs)
    return json.loads((job.root / "env.json").read_text())


def env_command(job, *options):
    return [sys.executable, "-m", "ddpdoctor", "env", "--json", job.root / "env.json", *options]


def test_two_nodes_reduce_and_are_compared(job):
    command = env_command(job, "--timeout", "200", "--ignore", "shm-too-small")
    report = report_of_nodes(job, [command, ["prlimit", "--nofile=777", *command]])
    assert report["run"]["ranks"].startswith("2 of 2 answered")
    assert report["run"]["reduce"].endswith(" ms")
    assert [f["title"] for f in report["findings"]] == ["the nodes differ in the open-file limit"]


def test_a_missing_node(job):
    report = report_of_nodes(job, [env_command(job, "--timeout", "2"), ["true"]])
    assert report["findings"][0]["evidence"]["missing"] == [1]
