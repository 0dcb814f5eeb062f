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


@pytest.hookimpl(tryfirst=True)  # before xdist reads the groups
def pytest_collection_modifyitems(items):
    """Tests that share a run go to one worker, so that it is made once. The rest go anywhere."""
    for item in items:
        if "new_job" in item.fixturenames:
            shared = sorted(name for name in item.fixturenames if name in vars(item.module))
            item.add_marker(pytest.mark.xdist_group("-".join([item.path.stem, *shared])))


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
