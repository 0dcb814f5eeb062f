"""Run ddpdoctor's commands in this process, on saved files or on evidence in place of a job."""

import contextlib
import io
import json
import os
import sys
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

from ddpdoctor import evidence_file
from ddpdoctor.cli import app, examine
from ddpdoctor.evidence import Crash, Evidence, Failure, Frame, JobEnded, Machine
from ddpdoctor.evidence.job import ScriptStarted

DATA = Path(__file__).parents[1] / "data"
RELEASED = DATA / "released"


@dataclass
class Answer:
    status: int
    stdout: str
    stderr: str

    @property
    def report(self):
        """Of a command that was given `--json -`."""
        return json.loads(self.stdout)

    @property
    def words(self):
        """All that was printed, whatever its line breaks."""
        return " ".join(f"{self.stdout} {self.stderr}".split())

    @property
    def checks(self):
        return [finding["check"] for finding in self.report["findings"]]


def doctor(*arguments, stdin=b""):
    streams = {
        "stdin": io.TextIOWrapper(io.BufferedReader(io.BytesIO(stdin))),
        "stdout": io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True),
        "stderr": io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True),
    }
    with (
        mock.patch.multiple(sys, argv=["ddpdoctor", *map(str, arguments)], **streams),
        mock.patch.dict(os.environ, DDPDOCTOR_DEBUG="1", NO_COLOR="1"),
        mock.patch.object(examine.machine, "guard_in_force", return_value="scratch layer"),
    ):
        try:
            app.main()
        except SystemExit as end:
            status = end.code
    printed = (streams[name].buffer.getvalue() for name in ("stdout", "stderr"))
    return Answer(status, *(data.decode(errors="surrogateescape") for data in printed))


@contextlib.contextmanager
def job_that_gives(evidence):
    """The commands that run a job get this evidence instead."""
    with mock.patch.object(examine.Prepared, "gather", return_value=evidence):
        yield


def check(evidence, *options):
    Path("train.py").touch()
    with job_that_gives(evidence):
        return doctor("check", *options, "train.py")


def run_of(*records, output="", command="check", how="exited"):
    machine = Machine(8, "affinity", 1 << 36, "the host", 1 << 35, 1 << 34, 1 << 34, "")
    end = JobEnded(how, 1, output, [])
    return Evidence(command, "train.py", [machine, ScriptStarted("train.py"), *records, end])


def crash(message="boom", line=1):
    """In train.py of the working folder."""
    place = Frame(os.path.abspath("train.py"), line, "<module>", True)
    return Crash("exception", Failure("ValueError", message, [place]))


def recorded(name):
    return evidence_file.load(RELEASED / f"{name}.evidence.json")
