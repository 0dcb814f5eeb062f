"""Take a launcher's place: the same variables, a few local ranks, and no rendezvous with anyone."""

from __future__ import annotations

import os
import sys
from typing import NoReturn

from ..evidence.base import Failure
from ..evidence.job import Crash, Died, Gap, Launched
from . import distributed, launch_lines, state

_MARK = "DDPDOCTOR_LAUNCHED"
_DEFAULT_RANKS = 2


def started_this_process() -> bool:
    return os.environ.pop(_MARK, None) is not None


def launch(name: str, words: list[str]) -> int:
    import subprocess

    try:
        line = launch_lines.parse(name, words)
    except launch_lines.BadLine as error:
        _reject(f"{name}: {error}")
    is_python = "no_python" not in line.options
    if is_python and not line.is_module and not os.path.isfile(line.script):
        _reject(f"no such file: {line.script}")
    per_node = line.per_node or state.plan.nproc or _DEFAULT_RANKS
    real_world = state.plan.world_size or per_node * line.nodes
    ranks = state.plan.nproc or min(real_world, _DEFAULT_RANKS)
    state.emit(Launched(ranks, per_node, real_world, line.nodes))
    if line.port:
        distributed.note_if_in_use(line.port)
    if line.left_out:
        state.emit(Gap(line.left_out, "the ranks were run with plain DDP"))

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
            state.emit(Died(pid, status))
            return 1
    return 0


def _reject(message: str) -> NoReturn:
    state.emit(Crash("target", Failure("", message)))
    sys.exit(2)


def _environment(rank: int, ranks: int) -> dict[str, str]:
    """For torch and for Paddle at once, as --nproc does not say which the script uses."""
    address, port = distributed.LOOPBACK, distributed.port_for("launcher")
    endpoints = [f"{address}:{distributed.port_for(f'rank-{n}')}" for n in range(ranks)]
    variables = {
        _MARK: 1,
        "MASTER_ADDR": address,
        "MASTER_PORT": port,
        "GROUP_RANK": 0,
        "GROUP_WORLD_SIZE": 1,
        "ROLE_NAME": "default",
        "TORCHELASTIC_RUN_ID": "ddpdoctor",
        "TORCHELASTIC_RESTART_COUNT": 0,
        "TORCHELASTIC_MAX_RESTARTS": 0,
        "PADDLE_MASTER": f"{address}:{port}",
        "PADDLE_DISTRI_BACKEND": "gloo",
        "PADDLE_CURRENT_ENDPOINT": endpoints[rank],
        "PADDLE_TRAINER_ENDPOINTS": ",".join(endpoints),
        **dict.fromkeys(("RANK", "LOCAL_RANK", "ROLE_RANK", "PADDLE_TRAINER_ID"), rank),
        **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"), ranks),
        "PADDLE_TRAINERS_NUM": ranks,
    }
    if state.plan.side_run == "nodes":
        variables.update(LOCAL_RANK=0, LOCAL_WORLD_SIZE=1, GROUP_RANK=rank, GROUP_WORLD_SIZE=ranks)
    threads = {"OMP_NUM_THREADS": "1"} if ranks > 1 else {}
    return {**threads, **os.environ, **{name: str(value) for name, value in variables.items()}}
