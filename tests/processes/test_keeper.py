"""The process that is the job's parent."""

import json
import os
import subprocess
import sys
from pathlib import Path

from ddpdoctor.evidence.base import encode
from ddpdoctor.protocol.plan import Plan, RunFolder

from ..support import PATIENCE

# Python runs no handler for a signal that comes between its last look and the start of a wait.
MISSING_FIRST_TICK = """
from ddpdoctor.runner import keeper

def miss(self, *_):
    keeper.signal.signal(keeper.signal.SIGALRM, tick.__get__(self))

tick, keeper.Keeper._tick = keeper.Keeper._tick, miss
keeper.main()
"""


def test_a_keeper_that_has_missed_a_tick_still_ends(tmp_path):
    folder = RunFolder(str(tmp_path / "run"))
    for path in (folder.layer, folder.notes):
        os.makedirs(path)
    Path(folder.plan).write_bytes(encode(Plan("check", sys.executable)))
    Path(folder.journal).touch()
    orders = {"command": ["true"], "cwd": "/", "environment": {}, "folder": folder.root}
    keeper = subprocess.run(
        [sys.executable, "-c", MISSING_FIRST_TICK],
        input=json.dumps(orders).encode() + b"\n",
        stdout=subprocess.PIPE,
        timeout=PATIENCE,
    )
    assert json.loads(keeper.stdout.splitlines()[-1]) == {"ended": True}
    assert not os.path.exists(folder.root)
