"""Gather the evidence of `ddpdoctor env`."""

from __future__ import annotations

import contextlib
import subprocess
import sys
import tempfile

from ..errors import WrongUse
from ..evidence.base import Record
from ..evidence.job import JobEnded
from ..evidence.survey import Surveyed, Tools
from ..evidence.view import Evidence
from ..protocol.log import Reader
from . import PACKAGE, machine, stacks

# Loads the package by its path, as the job's interpreter need not have it installed.
_START = """\
import importlib, importlib.util as u, sys
sys.path.remove("") if "" in sys.path else None
spec = u.spec_from_file_location("ddpdoctor", sys.argv.pop())
sys.modules["ddpdoctor"] = u.module_from_spec(spec)
importlib.import_module("ddpdoctor.probe.entry.survey").main()
"""
_IMPORT_SECONDS = 180


def survey(python: str, seconds: float) -> Evidence:
    """`seconds` is how long other ranks, and the all-reduce, are waited for."""
    with tempfile.TemporaryDirectory(prefix="ddpdoctor-") as folder:
        log = f"{folder}/evidence.jsonl"
        command = [python, "-B", "-c", _START, log, str(seconds), str(PACKAGE / "__init__.py")]
        try:
            done = subprocess.run(
                command,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                timeout=_IMPORT_SECONDS + 4 * seconds,
            )
            end = JobEnded("exited", done.returncode, done.stdout.decode(errors="replace"), [])
        except subprocess.TimeoutExpired:
            end = JobEnded("timeout")
        with contextlib.closing(Reader(log)) as reader:
            records: list[Record] = reader.read_new()
    if not any(isinstance(record, Surveyed) for record in records):
        last_words = (end.output.strip().splitlines() or [f"it ended with {end.status}"])[-1]
        raise WrongUse(f"{python} could not describe its environment: {last_words}")
    return Evidence("env", "this container", [machine.describe(), Tools(_py_spy()), *records, end])


def _py_spy() -> str:
    """Try it on a process that is no descendant of py-spy's, as a job is not."""
    program = stacks.py_spy()
    if program is None:
        return "is not installed"
    waiting = [sys.executable, "-I", "-c", "print(flush=True); input()"]
    pipe, nowhere = subprocess.PIPE, subprocess.DEVNULL
    with subprocess.Popen(waiting, stdin=pipe, stdout=pipe, stderr=nowhere) as child:
        assert child.stdout is not None
        child.stdout.readline()
        try:
            stacks.dump(child.pid)
        except stacks.NoStack as error:
            return f"cannot attach: {error}"
    return "can attach"
