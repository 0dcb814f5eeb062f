"""Set the probe up in a new interpreter, before any of the job's code runs."""

from __future__ import annotations

import os
import sys

from ..protocol import guard

_TRACKER = "from multiprocessing.resource_tracker import main;main("


def start() -> None:
    guard.ask("probed")
    if _TRACKER in "".join(getattr(sys, "orig_argv", ())[-1:]):
        return  # it runs none of the job's code, and would hold up the first spawned worker
    from ..evidence.base import decode
    from ..protocol.log import Writer
    from ..protocol.plan import FOLDER_VARIABLE, RunFolder
    from .core import stack_dumps
    from .core.process import process
    from .guard import imports

    folder = RunFolder(os.environ[FOLDER_VARIABLE])
    with open(folder.plan, "rb") as file:
        process.join_run(decode(file.read()), folder, Writer(folder.evidence).write)
    stack_dumps.arm()
    imports.install()
    from . import features  # only now, as it is most of the probe

    features.install()
