"""Take a launcher's place: the same variables, a few local ranks, and no rendezvous with anyone."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, NoReturn

from ...evidence.base import Failure, encode
from ...evidence.job import Crash, Died, Launched, NotExamined
from ...protocol.seat import SEAT_VARIABLE, Seat
from ..core.process import process
from ..core.registry import Registry
from . import lines, rendezvous
from .lines import Line

if TYPE_CHECKING:
    from subprocess import Popen

# Each gives a framework's own variables for a rank, from that rank and the number of ranks. All
# are set, as --nproc does not say which framework the script uses.
RANK_VARIABLES: Registry[Callable[[int, int], dict[str, object]]] = Registry()
_MARK = "DDPDOCTOR_LAUNCHED"
_POLL_SECONDS = 0.02
_NOT_FOUND = 127


def started_this_process() -> bool:
    if os.environ.pop(_MARK, None) is None:
        return False
    if process.seat.task_of:
        process.claim(f"tasks-are-ranks-{process.seat.task_of}")
    return True


def launch(name: str, words: list[str]) -> int:
    _leave_to_one_task()
    try:
        line = lines.parse(name, words)
    except lines.BadLine as error:
        _reject(f"{name}: {error}")
    if line.task_variables is not None:
        return _run_tasks(line)
    is_python = "no_python" not in line.options
    if is_python and not line.is_module and not os.path.isfile(line.script):
        _reject(f"no such file: {line.script}")
    seats = line.world.seats(process.plan)
    _announce(line, seats)
    command = [sys.executable, "-u", *["-m"] * line.is_module] * is_python
    children = []
    for seat in seats:
        added = [line.rank_argument.format(seat.local_rank)] * bool(line.rank_argument)
        words = [*command, line.script, *added, *line.arguments]
        children.append(_start(line, words, seat, _rank_variables(seat)))
    failed = _wait(children)
    if failed is not None:
        process.emit(Died(failed.pid, failed.returncode))
    return int(failed is not None)


def _reject(message: str) -> NoReturn:
    process.emit(Crash("target", Failure("", message)))
    sys.exit(2)


def _announce(line: Line, seats: list[Seat]) -> None:
    plan, world = process.plan, line.world
    launched = Launched(len(seats), world.ranks_per_node(plan), world.size(plan), world.nodes)
    launched.is_size_known, launched.can_take_real_size = world.is_known(plan), True
    process.emit(launched)
    if line.port:
        rendezvous.note_if_in_use(line.port)
    if not world.is_known(plan) and not plan.adds_launcher:
        why = "its launch line does not say how many ranks it has; give --world-size"
        process.emit(NotExamined("the job at its real size", why))


def _run_tasks(line: Line) -> int:
    """srun and mpirun start any command. Only running it shows whether that is a rank."""
    seats = line.world.seats(process.plan)
    asked = [line.script, *line.arguments]
    are_ranks, is_launcher = (
        process.folder.note(f"tasks-{what}-{os.getpid()}") for what in ("are-ranks", "launch")
    )

    def start(seat: Seat) -> Popen[bytes]:
        assert line.task_variables is not None
        return _start(line, asked, seat, line.task_variables(seat))

    try:
        tasks = [start(replace(seat, task_of=os.getpid())) for seat in seats]
    except OSError as error:
        print(f"{line.script}: {error.strerror}", file=sys.stderr)
        return _NOT_FOUND
    failed = _wait(tasks, are_ranks, is_launcher)
    if os.path.exists(are_ranks):
        _announce(line, seats)
        failed = failed or _wait(tasks, is_launcher)
    if os.path.exists(is_launcher):
        for task in tasks:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(task.pid, signal.SIGKILL)
            task.wait()
        # One task is enough, and the launcher in it must read the real job's numbers.
        first = line.world.seats(replace(process.plan, at_real_size=True, world_size=None))[0]
        failed = _wait([start(first)])
    elif failed is not None and os.path.exists(are_ranks):
        process.emit(Died(failed.pid, failed.returncode))
    return 0 if failed is None else abs(failed.returncode)


def _leave_to_one_task() -> None:
    if process.seat.task_of:
        process.claim(f"tasks-launch-{process.seat.task_of}")
        while True:
            time.sleep(3600)


def _start(line: Line, words: list[str], seat: Seat, variables: dict[str, object]) -> Popen[bytes]:
    import subprocess

    seat.stage = process.stage
    environment = {"OMP_NUM_THREADS": "1"} if seat.started > 1 else {}
    environment.update({**os.environ, **line.variables, _MARK: "1"})
    environment.update({name: str(value) for name, value in variables.items()})
    environment[SEAT_VARIABLE] = encode(seat).decode()
    group = os.setpgrp if seat.task_of else None
    return subprocess.Popen(words, env=environment, cwd=line.folder, preexec_fn=group)


def _wait(children: list[Popen[bytes]], *notes: str) -> Popen[bytes] | None:
    """Until all have ended, one has failed, or one of the notes is there. Returns the failed."""
    while not any(map(os.path.exists, notes)):
        statuses = [child.poll() for child in children]
        if any(statuses) or None not in statuses:
            return next((child for child in children if child.returncode), None)
        time.sleep(_POLL_SECONDS)
    return None


def _rank_variables(seat: Seat) -> dict[str, object]:
    variables: dict[str, object] = {
        "MASTER_ADDR": rendezvous.LOOPBACK,
        "MASTER_PORT": rendezvous.port_for("launcher"),
        "RANK": seat.rank,
        "WORLD_SIZE": seat.size,
        "LOCAL_RANK": seat.local_rank,
        "LOCAL_WORLD_SIZE": seat.local_size,
        "GROUP_RANK": seat.node,
        "GROUP_WORLD_SIZE": seat.nodes,
    }
    for variables_of in RANK_VARIABLES:
        variables.update(variables_of(seat.rank, seat.size))
    return variables
