"""Patches in a real job: the libraries' targets are there, and one that is not does no harm."""

import subprocess
import sys

from ..logic.probe.test_structure import NEED_TORCH
from ..support import PATIENCE


def test_a_library_that_has_changed_makes_the_run_incomplete(job):
    job.write("site-packages/uvloop.py", "__version__ = '99'")
    job.write("site-packages/safetensors.py", "")
    job.environment["PYTHONPATH"] = str(job.folder / "site-packages")
    job.write("train.py", "import uvloop, safetensors")
    result = job.check("-v")
    result.assert_ran_to_its_end()
    assert (result.status, result.report["findings"]) == (3, [])
    assert "requests through uvloop" in result.not_examined and "uvloop 99" in result.not_examined
    assert "safetensors.safe_open could not be patched" in result.stderr
    assert "safetensors" not in result.not_examined


def test_a_stand_in_that_cannot_be_set_up_makes_the_run_incomplete(job):
    result = job.script("""
        del torch.utils.backend_registration._setup_privateuseone_for_python_backend
        import torch_npu
    """).check()  # fmt: skip
    assert (result.status, result.report["findings"]) == (3, [])
    assert "the stand-in NPU needs a later torch" in result.not_examined


def test_torch_still_knows_who_registered_an_operator(job):
    job.script("""
        import heapq, inspect, sys
        from torch._library.utils import get_source
        assert get_source(1) == f"{__file__}:{inspect.currentframe().f_lineno}"
        callers = []
        heapq.nsmallest(2, [1, 2, 3], key=lambda n: callers.append(sys._getframe(1)) or n)
        assert inspect.getmodule(callers[0]) is heapq
        assert inspect.getmodule(inspect.currentframe()) is sys.modules[__name__]
        made = eval("__import__('sys')._getframe()", {"__name__": "heapq"})
        assert inspect.getmodule(made) is inspect.getmodule.__wrapped__(made)
    """).check().assert_ran_to_its_end()  # fmt: skip


def test_the_modules_that_need_torch_can_each_be_imported_alone():
    program = (
        "import importlib, sys\n"
        "for name in sys.argv[1:]:\n"
        "    for loaded in [n for n in sys.modules if n.startswith('ddpdoctor')]:\n"
        "        del sys.modules[loaded]\n"
        "    print(importlib.import_module(f'ddpdoctor.probe.{name}').__name__)\n"
    )
    done = subprocess.run(
        [sys.executable, "-c", program, *NEED_TORCH],
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )
    assert (done.returncode, len(done.stdout.split())) == (0, len(NEED_TORCH)), done.stderr
    assert NEED_TORCH
