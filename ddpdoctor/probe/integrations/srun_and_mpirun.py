"""srun and mpirun, which start one task for each rank and tell it so in their own variables."""

from __future__ import annotations

import math
import os
import re
from typing import Any

from ...evidence.base import Attribution
from ...evidence.job import NotExamined
from ...protocol import slurm
from ...protocol.seat import TASK_LAUNCHER, Seat
from ..core import attribution
from ..core.integration import Integration
from ..core.patching import Patch
from ..core.process import process
from ..launch import lines
from ..launch.lines import BadLine, Launcher, Line

_CONTAINERS = ("singularity", "apptainer", "enroot", "shifter", "ch-run", "docker", "podman")
_MPI_ONE_VALUE = re.compile(
    r"[ncNHfx]|np|npernode|npersocket|ppn|perhost|hosts?|(host|machine|rank)file|(map|bind|rank)-"
    r"(by|to)|wdir|wd|prefix|path|output(-filename)?|timeout|iface|bootstrap|launcher|cpu-list|tune"
)
_MPI_TWO_VALUES = re.compile(r"(g|prte|pmix)?mca|g?env")
_OVER_MPI = "its ranks use MPI itself, which ddpdoctor's own launcher does not set up"


def _command(words: list[str]) -> Line:
    if words and os.path.basename(words[0]) in _CONTAINERS:  # we are taken to be inside it
        words = next((words[n:] for n, word in enumerate(words) if slurm.starts_a_job(word)), words)
    if not words:
        raise BadLine("it names no command")
    return Line(words[0], words[1:], {})


def _world_size_of_script(seat: Seat) -> dict[str, object]:
    """A batch script often works WORLD_SIZE out from Slurm's numbers before it calls srun."""
    return {"WORLD_SIZE": seat.size} if os.environ.get("WORLD_SIZE") == str(seat.real_size) else {}


def _read_srun(name: str, words: list[str]) -> Line:
    options, command = slurm.split(words)
    line, shape = _command(command), slurm.shape(options, os.environ)
    line.nodes, line.per_node, line.total = shape.nodes, shape.tasks_per_node, shape.tasks
    line.folder, line.variables = options.get("chdir"), slurm.exported(options)
    is_bound = "none" not in (options.get("gpu-bind"), os.environ.get("SLURM_GPU_BIND"))
    line.devices_per_rank = shape.gpus_per_task if is_bound else 0
    line.devices_per_node = shape.gpus_per_node
    of_job = slurm.job_variables(options, shape)

    def variables(seat: Seat) -> dict[str, object]:
        found: dict[str, object] = {n: os.environ.get(n, value) for n, value in of_job.items()}
        found.update(slurm.size_variables(seat.nodes, seat.size), **_world_size_of_script(seat))
        found.update(SLURM_PROCID=seat.rank, SLURM_LOCALID=seat.local_rank, SLURM_NODEID=seat.node)
        found.update(SLURM_STEP_ID=0, SLURM_STEPID=0, SLURM_STEP_NODELIST=found["SLURM_NODELIST"])
        found.update(SLURM_STEP_NUM_TASKS=seat.size, SLURM_STEP_NUM_NODES=seat.nodes)
        found["SLURM_STEP_TASKS_PER_NODE"] = found["SLURM_TASKS_PER_NODE"]
        found["SLURMD_NODENAME"] = slurm.host_name(seat.node)
        if line.devices_per_rank and "CUDA_VISIBLE_DEVICES" not in process.plan.shells_devices:
            found["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, range(line.devices_per_rank)))
        return found

    line.task_variables = variables
    return line


def _split_mpirun(words: list[str]) -> tuple[dict[str, str], dict[str, str], list[str]]:
    """Its options, the variables that it passes on, and its command."""
    options, variables = {}, {}
    while words and words[0].startswith("-"):
        name, has_value, value = words[0].lstrip("-").partition("=")
        taken = 2 if _MPI_TWO_VALUES.fullmatch(name) else int(bool(_MPI_ONE_VALUE.fullmatch(name)))
        taken = 0 if has_value else taken
        values, words = [value] * bool(has_value) + words[1 : 1 + taken], words[1 + taken :]
        options[name] = values[0] if values else ""
        if name in ("x", "env", "genv") and "=" in "=".join(values):
            variable, _, variables[variable] = "=".join(values).partition("=")
    return options, variables, words


def _mpi_slots(options: dict[str, str]) -> list[int]:
    listed = next((options[name] for name in ("H", "host", "hosts") if name in options), "")
    path = next((options[n] for n in ("hostfile", "machinefile", "f") if n in options), "")
    return list(lines.slots(listed.split(",") if listed or not path else lines.read(path)).values())


def _read_mpirun(name: str, words: list[str]) -> Line:
    options, variables, command = _split_mpirun(words)
    line, slots = _command(command), _mpi_slots(options)
    line.folder, line.variables = options.get("wdir", options.get("wd")), variables
    in_slurm = slurm.shape({}, os.environ) if "SLURM_JOB_ID" in os.environ else None
    hosts = len(slots) or (in_slurm.nodes if in_slurm else 1)
    mapped = re.match(r"ppr:(\d+):node", options.get("map-by", ""))
    per_node = (
        int(mapped[1]) if mapped else lines.number(options, "N", "npernode", "ppn", "perhost")
    )
    line.total = lines.number(options, "np", "n", "c") or (per_node or 0) * hosts or sum(slots)
    line.total = line.total or (in_slurm.tasks if in_slurm else 0)
    if line.total:
        evenly = math.ceil(line.total / hosts)
        line.per_node = min(line.total, per_node or max([evenly, *slots]))
        line.nodes = math.ceil(line.total / line.per_node)
    line.devices_per_node = in_slurm.gpus_per_node if in_slurm else 0
    line.task_variables = _mpi_variables
    return line


def _mpi_variables(seat: Seat) -> dict[str, object]:
    """Those of Open MPI and of Hydra, since the line does not say whose mpirun it is for."""
    return {
        **dict.fromkeys(("OMPI_COMM_WORLD_RANK", "PMI_RANK"), seat.rank),
        **dict.fromkeys(("OMPI_COMM_WORLD_SIZE", "OMPI_UNIVERSE_SIZE", "PMI_SIZE"), seat.size),
        **dict.fromkeys(("OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID"), seat.local_rank),
        **dict.fromkeys(("OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS"), seat.local_size),
        "OMPI_COMM_WORLD_NODE_RANK": seat.local_rank,
        **_world_size_of_script(seat),
    }


def _note_mpi(module: Any) -> None:
    if process.seat.task_of and process.seat.size > 1:
        process.emit(NotExamined("the job on several ranks", _OVER_MPI, blocking=True))
        attribution.EXPLAINERS.add(lambda error: Attribution("world-size", "seen", _OVER_MPI))


INTEGRATION = Integration(
    "mpi4py",
    patches={"launch": [Patch("mpi4py.MPI", "a note that MPI is in use", _note_mpi)]},
    tells={
        lines.LAUNCHERS: [
            Launcher((f"{TASK_LAUNCHER} srun",), _read_srun),
            Launcher((f"{TASK_LAUNCHER} mpirun", f"{TASK_LAUNCHER} mpiexec"), _read_mpirun),
        ]
    },
)
