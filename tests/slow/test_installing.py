"""Installed as users install it: apart from the job, and with nothing to write to."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

from ..support import FORK_ONLY, PATIENCE

ROOT = Path(__file__).parents[2]
TOOLS = ("typer", "rich", "psutil", "py-spy", "libcst", "tomli", "msgspec", "chardet", "jinja2")


def run(*command, **options):
    return subprocess.run(command, check=True, timeout=3 * PATIENCE, **options)


def test_apart_from_the_job_and_read_only(job):
    """From git, of which pip builds a wheel."""
    copy, tool, bare = (job.root / name for name in ("copy", "tool", "bare"))
    shutil.copytree(
        ROOT, copy, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__")
    )
    venv.create(tool)
    pip = (sys.executable, "-m", "pip", "--python", tool / "bin/python", "--quiet")
    git = ("git", "-C", copy, "-c", "user.name=test", "-c", "user.email=test@example.invalid")
    for words in (["init", "-q"], ["add", "."], ["commit", "-qm", "All"]):
        run(*git, *words)
    run(*pip, "install", "--no-compile", *TOOLS)
    run(*pip, "install", "--no-deps", f"git+file://{copy}")

    # The job's environment has torch, and none of ours.
    venv.create(bare)
    packages = Path(sysconfig.get_path("purelib"))
    theirs = bare / packages.relative_to(sys.prefix)
    for entry in packages.iterdir():
        if not entry.name.lower().startswith((*TOOLS, "ddpdoctor", "__editable__")):
            (theirs / entry.name).symlink_to(entry)

    job.script("open('log', 'w')\nloader = DataLoader([torch.ones(1), torch.ones(2)], 2)")
    environment = {
        **job.environment,
        "HOME": str(job.folder),
        "XDG_CACHE_HOME": "",
        "PYTHONPATH": "",
    }
    # Without these rights, root is held to permissions like anyone else.
    ordinary = ["setpriv", "--bounding-set=-all", "--inh-caps=-all"] * (os.geteuid() == 0)
    job.folder.chmod(0o555)
    try:
        for command, check in (
            (["check", *FORK_ONLY], "collate-error"),
            (["scan-dataset"], "collate-error"),
        ):
            line = [*ordinary, tool / "bin/ddpdoctor", *command, "--python", bare / "bin/python"]
            done = subprocess.run(
                [*line, "--json", "-", "train.py"],
                cwd=job.folder,
                env=environment,
                capture_output=True,
            )
            assert [f["check"] for f in json.loads(done.stdout)["findings"]] == [check], done
    finally:
        job.folder.chmod(0o755)
