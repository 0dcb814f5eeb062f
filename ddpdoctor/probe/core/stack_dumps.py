"""Have this process write its stack to a file when it crashes, and when the runner asks."""

from __future__ import annotations

import faulthandler
import os

from ...protocol.plan import STACK_SIGNAL
from . import patching
from .patching import Call, wrap
from .process import process

# The descriptor of that file. A forked child replaces its parent's.
_descriptors: list[int] = []


def arm() -> None:
    flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT
    descriptor = os.open(process.folder.stack(os.getpid()), flags, 0o600)
    faulthandler.disable()  # or `enable` would not take the signals back from a framework
    faulthandler.enable(descriptor)
    faulthandler.register(STACK_SIGNAL, descriptor)
    while _descriptors:
        os.close(_descriptors.pop())
    _descriptors.append(descriptor)


def dump_on_exit() -> None:
    """Make `os._exit` leave a stack, as a fatal signal does."""
    patching.install(wrap("os", "_exit", _exit_with_stack))


def _exit_with_stack(real: Call, status: int) -> None:
    os.write(_descriptors[0], b"Fatal Python error: os._exit\n")
    faulthandler.dump_traceback(_descriptors[0], all_threads=False)
    real(status)
