import subprocess

import pytest

from .support import Job

SMALL_SHM = (
    "unshare",
    "-rm",
    "sh",
    "-c",
    'mount -t tmpfs -o size=16m x /dev/shm && exec "$@"',
    "sh",
)


@pytest.fixture
def job(tmp_path):
    return Job(tmp_path)


@pytest.fixture(scope="session")
def new_job(tmp_path_factory):
    """For fixtures whose one run serves several tests: importing torch is most of a run's cost."""
    return lambda: Job(tmp_path_factory.mktemp("shared"))


@pytest.fixture
def small_shm():
    if subprocess.run([*SMALL_SHM, "true"], capture_output=True).returncode:
        pytest.skip("cannot mount a private /dev/shm here")
    return SMALL_SHM
