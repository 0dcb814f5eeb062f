"""Set the probe up in a new interpreter, before any of the job's code runs."""

from __future__ import annotations

import signal

from ..evidence.plan import NUDGE_SIGNAL
from . import (
    distributed,
    ending,
    frames,
    mainrun,
    model_splits,
    paddle_job,
    processes,
    state,
    teardown,
)
from .devices import choice
from .guard import commands, files, imports, native, network
from .loaders import capture


def start() -> None:
    frames.arm_stack_dumps()
    signal.signal(NUDGE_SIGNAL, ending.on_nudge)
    for part in (
        teardown,
        files,
        native,
        imports,
        commands,
        network,
        mainrun,
        processes,
        distributed,
        model_splits,
        choice,
        paddle_job,
        capture,
        ending,
    ):
        part.install()
    if state.plan.is_seeded:
        from . import patched

        patched.install()
    if state.plan.command == "rehearse":
        from .rehearsal import setup

        setup.install()
    elif state.plan.command == "scan-dataset":
        from .scan import handlers

        handlers.install()
