"""The process that is the job's parent ends when it is told to."""

import json
import os
import select
import subprocess
import sys
from pathlib import Path

import pytest

from ddpdoctor.evidence.base import encode
from ddpdoctor.protocol.plan import Plan, RunFolder

from ..support import PATIENCE

# Python runs no handler for a signal that comes between its last look and the start of a wait.
MISSING_FIRST_TICK = """
def miss(self, *_):
    keeper.signal.signal(keeper.signal.SIGALRM, tick.__get__(self))

tick, keeper.Keeper._tick = keeper.Keeper._tick, miss
"""


@pytest.mark.parametrize("hindrance", ["", MISSING_FIRST_TICK], ids=["plain", "missed tick"])
def test_an_end_that_is_ordered_at_once_is_heard(tmp_path, hindrance):
    folder = RunFolder(str(tmp_path / "run"))
    for path in (folder.layer, folder.notes):
        os.makedirs(path)
    Path(folder.plan).write_bytes(encode(Plan("check", sys.executable)))
    Path(folder.journal).touch()
    orders = {"command": ["sleep", "999"], "cwd": "/", "environment": {}, "folder": folder.root}
    program = f"from ddpdoctor.runner import keeper\n{hindrance}\nkeeper.main()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen([sys.executable, "-c", program], **pipes) as keeper:
        try:
            keeper.stdin.write(json.dumps(orders).encode() + b"\nend\n")
            assert "pid" in json.loads(keeper.stdout.readline())
            assert select.select([keeper.stdout], [], [], PATIENCE)[0]
            assert json.loads(keeper.stdout.readline()) == {"ended": True}
        finally:
            keeper.kill()
