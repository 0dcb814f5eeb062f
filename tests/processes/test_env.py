"""ddpdoctor env on one machine."""

import json
import venv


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
