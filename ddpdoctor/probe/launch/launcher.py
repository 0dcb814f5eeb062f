"""Take a launcher's place: the same variables, a few local ranks, and no rendezvous with anyone."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from typing import NoReturn

from ...evidence.base import Failure
from ...evidence.job import Crash, Died, Launched, NotExamined
from ..core.process import process
from ..core.registry import Registry
from . import lines, rendezvous

# Each gives a framework's own variables for a rank, from that rank and the number of ranks. All
# are set, as --nproc does not say which framework the script uses.
RANK_VARIABLES: Registry[Callable[[int, int], dict[str, object]]] = Registry()
_MARK = "DDPDOCTOR_LAUNCHED"
_DEFAULT_RANKS = 2


def started_this_process() -> bool:
    return os.environ.pop(_MARK, None) is not None


def launch(name: str, words: list[str]) -> int:
    import subprocess

    try:
        line = lines.parse(name, words)
    except lines.BadLine as error:
        _reject(f"{name}: {error}")
    is_python = "no_python" not in line.options
    if is_python and not line.is_module and not os.path.isfile(line.script):
        _reject(f"no such file: {line.script}")
    per_node = line.per_node or process.plan.nproc or _DEFAULT_RANKS
    real_world = process.plan.world_size or per_node * line.nodes
    ranks = process.plan.nproc or min(real_world, _DEFAULT_RANKS)
    process.emit(Launched(ranks, per_node, real_world, line.nodes))
    if line.port:
        rendezvous.note_if_in_use(line.port)
    if line.left_out:
        process.emit(NotExamined(line.left_out, "the ranks were run with plain DDP"))

    os.environ.update(line.variables, DDPDOCTOR_WORLD_SIZE=str(real_world))
    command = [sys.executable, "-u", *["-m"] * line.is_module] * is_python
    children = {}
    for rank in range(ranks):
        environment = _environment(rank, ranks)
        added = [line.rank_argument.format(environment["LOCAL_RANK"])] * bool(line.rank_argument)
        child = subprocess.Popen([*command, line.script, *added, *line.arguments], env=environment)
        children[child.pid] = child
    while children:
        pid, raw_status = os.wait()
        status = os.waitstatus_to_exitcode(raw_status)
        if children.pop(pid, None) and status:
            process.emit(Died(pid, status))
            return 1
    return 0


def _reject(message: str) -> NoReturn:
    process.emit(Crash("target", Failure("", message)))
    sys.exit(2)


def _environment(rank: int, ranks: int) -> dict[str, str]:
    variables: dict[str, object] = {
        _MARK: 1,
        "MASTER_ADDR": rendezvous.LOOPBACK,
        "MASTER_PORT": rendezvous.port_for("launcher"),
        "GROUP_RANK": 0,
        "GROUP_WORLD_SIZE": 1,
        **dict.fromkeys(("RANK", "LOCAL_RANK"), rank),
        **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), ranks),
    }
    for variables_of in RANK_VARIABLES:
        variables.update(variables_of(rank, ranks))
    if process.plan.side_run == "nodes":
        variables.update(LOCAL_RANK=0, LOCAL_WORLD_SIZE=1, GROUP_RANK=rank, GROUP_WORLD_SIZE=ranks)
    threads = {"OMP_NUM_THREADS": "1"} if ranks > 1 else {}
    return {**threads, **os.environ, **{name: str(value) for name, value in variables.items()}}
