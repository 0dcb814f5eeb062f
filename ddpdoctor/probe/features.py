"""Which features each command installs, and in which order."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..protocol.plan import Command, Plan
from . import integrations
from .core import patching
from .core.integration import Feature
from .core.process import process
from .devices import watching
from .guard import commands, denials, files, network, offline
from .launch import made_up_peers, rendezvous
from .lifecycle import children, crashes, main_script, seeding, shutdown, stopping
from .loaders import capture, fork_server, matrix, module_state, passes, trial, watch
from .memory import forecast
from .shortening import artifacts, feed, loops, producers, rewriter, saving, skipped_files
from .training import checkpoints, made_up_values, midway, resume_options, too_large


class Row(NamedTuple):
    feature: Feature
    is_wanted: Callable[[Plan], bool]
    installs: Sequence[Callable[[], None]] = ()


def _always(plan: Plan) -> bool:
    return True


def _only(*commands: Command) -> Callable[[Plan], bool]:
    return lambda plan: plan.command in commands


def _install_matrix() -> None:
    capture.EXAMINERS.add(matrix.begin)
    patching.install(*trial.PATCHES)


def _install_scan() -> None:
    from .scan import session  # only now, as each process of the other commands would pay for it

    session.install()


# Each feature is followed by the integrations' patches for it. Where two patches wrap the same
# function, the later one is further out: it sees the call first, and as the job made it.
FEATURES = (
    Row("shutdown", _always, [shutdown.install]),
    Row(
        "guard",
        _always,
        [part.install for part in (files, denials, commands, network, offline)],
    ),
    Row("script", _always, [part.install for part in (main_script, children, stopping, crashes)]),
    Row("launch", _always, [rendezvous.install, made_up_peers.install]),
    Row("devices", _always, [watching.install, too_large.follow_others, made_up_values.install]),
    Row("loaders", _always, [part.install for part in (capture, watch, module_state, passes)]),
    Row("matrix", _only("check", "rehearse"), [_install_matrix, fork_server.install]),
    Row("first-step", lambda plan: not plan.trains),
    Row("seeding", lambda plan: plan.is_seeded, [seeding.install]),
    Row("scan", _only("scan-dataset"), [_install_scan]),
    Row(
        "training",
        lambda plan: plan.trains,
        [part.install for part in (checkpoints, saving, midway, resume_options, forecast)],
    ),
    Row(
        "shortening",
        lambda plan: plan.trains,
        [part.install for part in (rewriter, loops, feed, artifacts, producers, skipped_files)],
    ),
)


def install() -> None:
    libraries = integrations.load()
    for library in libraries:
        library.register()
    for row in FEATURES:
        if row.is_wanted(process.plan):
            for part in row.installs:
                part()
            for library in libraries:
                library.install(row.feature)
