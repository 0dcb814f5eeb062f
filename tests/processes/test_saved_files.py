"""Evidence of a real run, and a scan state that the first release wrote."""

import json
import shutil
import signal
from pathlib import Path

from ..support import FORK_AND_SERVER, PATIENCE, indexes_of

RELEASED = Path(__file__).parents[1] / "data/released"
SECRETS = ["from-the-environment-1", "from-an-argument-2", "in-a-variable-3", "in-a-command-4"]


def test_the_replay_equals_the_live_report_and_holds_no_secret(job):
    job.environment["SERVICE_TOKEN"] = SECRETS[0]
    job.script(f"""
        SESSION, SCALE = {SECRETS[2]!r}, 1

        class Scaled(Numbers):
            def __getitem__(self, i):
                return torch.ones(2) * SCALE * len(SESSION)

        if __name__ == "__main__":
            print(os.environ["SERVICE_TOKEN"], sys.argv, SESSION)
            os.system("git push origin {SECRETS[3]}")
            SCALE = 2
            scaled = DataLoader(Scaled(), 4)
            listed = DataLoader(Numbers(), 4, collate_fn=lambda rows: rows)
    """)
    saved = job.root / "evidence.json"
    options = (*FORK_AND_SERVER, "--workers", "1", "--evidence", saved)
    live = job.run("check", *options, "train.py", "--", "--password", SECRETS[1])
    assert sorted(live.alarms()) == ["lost-global-state", "unpicklable-object"]
    assert [secret for secret in SECRETS if secret in saved.read_text()] == []

    (job.folder / "train.py").unlink()
    job.folder = job.root / "elsewhere"
    job.folder.mkdir()
    replayed = job.run("report", saved)
    (refused,) = replayed.report["guard"].pop("refused")
    assert refused["what"].startswith("git push <removed-")
    del live.report["guard"]["refused"]
    assert (replayed.status, replayed.report) == (live.status, live.report)


def test_evidence_is_saved_on_ctrl_c(job):
    job.write("train.py", "import time\nprint('started', flush=True)\ntime.sleep(600)")
    saved = job.root / "evidence.json"
    with job.start("check", "-v", "--evidence", saved, "train.py") as doctor:
        try:
            next(line for line in doctor.stderr if "started" in line)
            doctor.send_signal(signal.SIGINT)
            doctor.communicate(timeout=PATIENCE)
        finally:
            doctor.kill()
    replayed = job.run("report", saved)
    assert (doctor.returncode, replayed.status) == (130, 130)
    assert "it was interrupted" in replayed.not_examined


def test_a_scan_state_of_the_first_release_is_resumed(job):
    shutil.copy(RELEASED / "scanned.py", job.folder)
    state = job.root / "state.json"
    stored = (RELEASED / "scan-state.json").read_text()
    state.write_text(stored.replace('"/job/', json.dumps(f"{job.folder}/")[:-1]))
    job.environment["ALREADY_SCANNED"] = "16"
    result = job.run("scan-dataset", "--resume", "--state", state, "scanned.py")
    scan = result.report["loaders"][0]["scan"]
    assert (scan["resumed"], scan["scanned"], scan["complete"]) == (16, 40, True)
    assert indexes_of(result.finding("sample-error")) == [3, 7, 31]
    assert indexes_of(result.finding("sample-invalid")) == [11]


def test_a_folders_state_of_the_first_release_is_resumed(job):
    for number in range(6):
        job.write(f"images/{number}.pgm", b"P5 1 1 255\n" + b"x" * (number % 3 > 0))
    job.write("images/0.jsonl", "no JSON")
    state = job.root / "state.json"
    stored = json.loads((RELEASED / "folder-state.json").read_text())
    stored["scans"]["images"]["folders"] = {}  # or the files would be newer than the scan
    state.write_text(json.dumps(stored))
    result = job.run("scan-dataset", "--resume", "--state", state, "images")
    scan = result.report["loaders"][0]["scan"]
    assert (scan["resumed"], scan["scanned"], scan["complete"]) == (2, 7, True)
    assert sorted(i for finding in result.findings() for i in indexes_of(finding)) == [0, 3, 6]
