"""The first tier stays quick because its tests import no torch and start no process."""

import contextlib
import sys
from unittest import mock

import pytest

STARTS_A_PROCESS = {"os.fork", "os.forkpty", "os.posix_spawn", "os.system", "subprocess.Popen"}
# Tests may put a fake torch into sys.modules. Only the real one loads this.
REAL_TORCH = "torch._utils_internal"

_is_watching = False


def refuse(what):
    # The exception is no Exception, so the code under test does not swallow it.
    pytest.fail(f"{what}, so this test belongs in tests/processes")


def audit(event, arguments):
    if _is_watching and event in STARTS_A_PROCESS:
        refuse(f"a process is started ({event})")
    if _is_watching and event == "import" and arguments[0] == REAL_TORCH:
        refuse("torch is imported")


sys.addaudithook(audit)


@contextlib.contextmanager
def watching():
    global _is_watching
    if REAL_TORCH in sys.modules:
        pytest.fail("a test module has imported torch; only the jobs that tests write may")
    # This is how multiprocessing spawns, and it raises no audit event.
    with mock.patch("_posixsubprocess.fork_exec", lambda *_: refuse("a process is spawned")):
        _is_watching = True
        try:
            yield
        finally:
            _is_watching = False


# Hooks rather than a fixture, so that fixtures of every scope are watched too.
@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup():
    with watching():
        return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    with watching():
        return (yield)
