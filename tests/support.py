"""Write a small job, run ddpdoctor on it for real, and hold it to its promise of no harm."""

import functools
import hashlib
import json
import os
import socket
import subprocess
import sys
import textwrap
import uuid
from dataclasses import dataclass
from pathlib import Path

import psutil

DOCTOR = [sys.executable, "-m", "ddpdoctor"]
FORK_ONLY = ("--start-methods", "fork")
# The fork server imports torch once for all cells, which makes it the cheap way to test pickling.
FORK_AND_SERVER = ("--start-methods", "fork,forkserver")
PATIENCE = 300
_MARK = "TEST_JOB_MARK"

# What most test jobs begin with.
HEADER = """\
import os, sys
import numpy as np
import torch
from torch.utils.data import *

class Numbers(Dataset):
    def __init__(self, count=16):
        self.count = count
    def __len__(self):
        return self.count
    def __getitem__(self, i):
        return torch.full((2,), float(i))

"""
if sys.version_info >= (3, 14):
    # The test jobs are written for a Python whose default start method is fork.
    _FORK = "mp.context._default_context._default_context = mp.get_context('fork')"
    HEADER = HEADER.replace("import os, sys", f"import os, sys, multiprocessing as mp; {_FORK}")


@dataclass
class Result:
    job: "Job"
    status: int
    stdout: str
    stderr: str
    report: dict | None

    def __repr__(self):
        return f"exit status {self.status}\n{self.stdout}\n{self.stderr}"

    def findings(self, check=None, loader=None):
        assert self.report is not None, self
        if loader is not None:
            self.assert_examined(loader)  # or a misspelt name would count as healthy
        return [
            finding
            for finding in self.report["findings"]
            if check in (None, finding["check"])
            and (loader is None or loader in finding["evidence"].get("loaders", []))
        ]

    def finding(self, check, loader=None, about=""):
        """The only one of its kind."""
        found = [f for f in self.findings(check, loader) if about in f["title"]]
        assert len(found) == 1, self
        return found[0]

    def alarms(self, loader=None):
        return [f["check"] for f in self.findings(None, loader) if f["severity"] != "note"]

    def matrix(self, name):
        (loader,) = [entry for entry in self.report["loaders"] if entry["name"] == name]
        return {(c["start_method"], c["num_workers"]): c["outcome"] for c in loader["matrix"]}

    @property
    def not_examined(self):
        return "\n".join(f"{gap['what']}: {gap['why']}" for gap in self.report["not_examined"])

    def assert_ran_to_its_end(self):
        assert self.report["run"].get("script") == "ran to its end", self

    def examined_loaders(self):
        return [
            loader["name"]
            for loader in self.report["loaders"]
            if loader["matrix"] or (loader["scan"] and loader["scan"]["scanned"])
        ]

    def assert_examined(self, loader):
        assert loader in self.examined_loaders(), self

    def assert_passes(self, may_only_load=False):
        """No alarm, from a run that did what its command is for."""
        assert (self.status, self.alarms()) == (0, []), self
        command, run = self.report["command"], self.report["run"]
        if command == "env":
            assert "cpus" in run, self
        elif command == "attach":
            assert "sampled" in run, self
        elif command == "rehearse":
            self.assert_ran_to_its_end()
            loaded = may_only_load and self.examined_loaders()
            assert "trained" in run or "ranks" in run or loaded, self
        elif not self.examined_loaders():
            # Then all there was to examine is how the script uses devices.
            self.assert_ran_to_its_end()
            assert "devices" in run, self

    def assert_healthy(self, loader):
        assert self.alarms(loader) == [], self
        assert set(self.matrix(loader).values()) == {"ok"}, self


@functools.cache
def has_gpu():
    """Asks in another process, since the first tier relies on torch never being in this one."""
    if not any(os.path.exists(f"/dev/{name}") for name in ("nvidiactl", "dxg", "kfd")):
        return False
    question = "import sys, torch; sys.exit(not torch.cuda.device_count())"
    return subprocess.run([sys.executable, "-c", question]).returncode == 0


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def run_nodes(job, programs):
    """One torchrun agent for each program, on loopback."""
    job.environment["GLOO_SOCKET_IFNAME"] = "lo"
    launch = [sys.executable, "-m", "torch.distributed.run", f"--nnodes={len(programs)}"]
    launch += ["--master-addr=127.0.0.1", f"--master-port={free_port()}", "--no-python"]
    agents = [
        subprocess.Popen(
            [*launch, f"--node-rank={rank}", *program], env=job.environment, cwd=job.folder
        )
        for rank, program in enumerate(programs)
    ]
    try:
        for agent in agents:
            agent.wait(PATIENCE)
    finally:
        for agent in agents:
            agent.kill()
            agent.wait()


def text_of(finding):
    return json.dumps(finding, ensure_ascii=False)


def indexes_of(finding):
    return [sample["index"] for sample in finding["samples"]]


class Job:
    def __init__(self, root: Path):
        self.root, self.folder = root, root / "job"
        self.folder.mkdir()
        self.environment = {**os.environ, _MARK: uuid.uuid4().hex, "DDPDOCTOR_DEBUG": "1"}
        self.environment.update(COLUMNS="200", XDG_CACHE_HOME=str(root / "cache"))

    def write(self, name, text, header=""):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(text, bytes):
            path.write_bytes(text)
        else:
            path.write_text(header + textwrap.dedent(text).lstrip("\n"))
        return path

    def script(self, text):
        self.write("train.py", text, HEADER)
        return self

    def contents(self, folder=None):
        """A file's change time also tells of a change of its mode, owner, times or links."""
        folder = folder or self.folder
        return {
            path: (
                path.lstat().st_mode,
                path.lstat().st_ctime_ns,
                path.is_file() and hashlib.sha1(path.read_bytes()).digest(),
            )
            for path in folder.rglob("*")
        }

    def start(self, *arguments, prefix=(), **options):
        return subprocess.Popen(
            [*prefix, *DOCTOR, *arguments],
            cwd=self.folder,
            env=self.environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            errors="surrogateescape",
            **options,
        )

    def run(self, command, *arguments, may_write=False, prefix=()):
        before, saved = self.contents(), self.root / "report.json"
        saved.unlink(missing_ok=True)
        with self.start(command, "--json", saved, *arguments, prefix=prefix) as doctor:
            try:
                stdout, stderr = doctor.communicate(timeout=PATIENCE)
            finally:
                doctor.kill()
        report = json.loads(saved.read_text()) if saved.exists() else None
        result = Result(self, doctor.returncode, stdout, stderr, report)
        print(result)  # pytest shows it whole if the test fails
        assert self.processes() == [], result
        assert may_write or self.contents() == before, result
        assert "please report this" not in " ".join(stdout.split()), result
        return result

    def check(self, *options):
        return self.run("check", *options, "train.py")

    def scan(self, *options):
        return self.run("scan-dataset", *options, "train.py")

    def rehearse(self, *options):
        return self.run("rehearse", *FORK_ONLY, *options, "train.py")

    def processes(self):
        """All that this job's doctor started and that still live, wherever their parents are."""
        return [
            process
            for process in psutil.process_iter(["environ", "status"])
            if (process.info["environ"] or {}).get(_MARK) == self.environment[_MARK]
            and process.info["status"] != psutil.STATUS_ZOMBIE
        ]
