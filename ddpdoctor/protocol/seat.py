"""A rank's place in the job, as the launcher tells it to the process that it starts."""

from __future__ import annotations

from dataclasses import dataclass

from ..evidence.base import Value

SEAT_VARIABLE = "DDPDOCTOR_SEAT"
# The devices of a node about which nothing is known.
USUAL_NODE = 8
# The ranks that are started, and the devices that the stand-in offers, unless the user says.
DEFAULT_RANKS = 2
# The module that the guard runs in the place of srun and mpirun. It need not exist, since the probe
# takes a launcher's place before its module is looked for.
TASK_LAUNCHER = "ddpdoctor_tasks"


@dataclass
class Seat(Value):
    """The defaults are those of a process that no launcher started."""

    # In the world that the rank is shown, which may be smaller than the real job's.
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    node: int = 0
    nodes: int = 1
    real_size: int = 1
    # The ranks that run here.
    started: int = 1
    # How many the stand-in offers; 0 leaves that to it.
    devices: int = 0
    # Ranks with different numbers here see different devices under the same names.
    device_set: int = 0
    needs_stand_in: bool = False
    # Its node has more ranks than the real job's, by our choice.
    is_crowded: bool = False
    stage: int = 0
    # For one of srun's or mpirun's tasks: the process that started it.
    task_of: int = 0
