"""A scan that is killed and resumed."""

import socket

import psutil

from ..support import PATIENCE, indexes_of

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
