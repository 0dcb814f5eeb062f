"""Whatever a job does to files, it sees what it would without the guard, and nothing real changes."""

import os
import shutil
import subprocess
import sys

import pytest

from ..machines import MACHINES
from ..support import PATIENCE
from .jobs import random_changes

SEEDS, STEPS = int(os.environ.get("GUARD_SEEDS", 8)), 60


@pytest.mark.parametrize("machine", MACHINES)
def test_random_changes(job, machine):
    first, prefix = list(MACHINES).index(machine) * SEEDS, MACHINES[machine]()
    shutil.copy(random_changes.__file__, job.folder / "train.py")
    for seed in range(first, first + SEEDS):
        (job.folder / str(seed)).mkdir()
        random_changes.grow(job.folder / f"{seed}/top")
    plain, traces = shutil.copytree(job.folder, job.root / "plain", symlinks=True), job.root / "out"
    words = ["train.py", str(first), str(SEEDS), str(STEPS)]
    result = job.run(
        "check", "--allow-write", traces, "--", *words, traces / "guarded", prefix=prefix
    )
    result.assert_ran_to_its_end()
    command = [*prefix, sys.executable, *words, traces / "plain"]
    subprocess.run(command, cwd=plain, check=True, timeout=PATIENCE)
    expected, seen = ((traces / name).read_text().splitlines() for name in ("plain", "guarded"))
    assert len(expected) == SEEDS * STEPS
    for real, diverted in zip(expected, seen, strict=True):
        assert diverted == real
