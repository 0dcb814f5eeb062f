"""ddpdoctor env, alone and on several nodes."""

import json
import sys
import venv

from .support import run_nodes


def test_a_plain_container_and_its_secrets(job):
    job.environment.update(
        HF_TOKEN="hunter2", NCCL_AUTH_TOKEN="hunter2", NCCL_PROXY="me:hunter2@x", NCCL_DEBUG="WARN"
    )
    result = job.run("env", "--ignore", "shm-too-small")
    result.assert_passes()
    assert {"python", "torch", "cpus", "memory", "/dev/shm", "py-spy"} <= result.report[
        "run"
    ].keys()
    assert "NCCL_DEBUG=WARN" in result.stdout
    assert "hunter2" not in result.stdout + result.stderr + json.dumps(result.report)


def test_variables_that_contradict_the_machine_need_no_torch(job):
    venv.create(job.root / "bare")
    job.environment.update(NCCL_SOCKET_IFNAME="nowhere0", ASCEND_RT_VISIBLE_DEVICES="1,0")
    result = job.run("env", "--python", job.root / "bare/bin/python")
    assert result.report["run"]["torch"] == "is not installed"
    assert result.finding("launch-config", about="nowhere0")["severity"] == "warning"
    assert result.finding("launch-config", about="does not ascend")["severity"] == "error"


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
