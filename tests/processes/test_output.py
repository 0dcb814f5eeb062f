"""Where a real job's output goes, and what `--help` loads."""

import json
import subprocess
import sys

from ..support import PATIENCE

AWKWARD = r"""
    import os
    print("chatter")
    raise ValueError(os.fsdecode(b"caf\xe9"))
"""


def test_the_scripts_output_is_not_streamed_unless_asked_for(job):
    job.write("train.py", "print('chatter')")
    quiet = job.check()
    quiet.assert_ran_to_its_end()
    assert "chatter" not in quiet.stdout + quiet.stderr


def test_json_on_stdout_is_all_that_is_there_even_with_verbose(job):
    job.write("train.py", AWKWARD)
    with job.start("check", "-v", "--json", "-", "train.py") as doctor:
        stdout, stderr = doctor.communicate(timeout=PATIENCE)
    (finding,) = json.loads(stdout)["findings"]
    assert finding["evidence"]["message"] == "caf\udce9"
    assert "chatter" in stderr and "chatter" in finding["evidence"]["output"]


def test_help_loads_no_library_that_it_does_not_need():
    command = [sys.executable, "-X", "importtime", "-m", "ddpdoctor", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    loaded = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "typer" in loaded
    assert not loaded & {"chardet", "jinja2", "libcst", "msgspec", "torch"}
