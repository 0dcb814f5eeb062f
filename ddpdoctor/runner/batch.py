"""Give a shell or batch script what a cluster would: Slurm's variables, and its commands."""

from __future__ import annotations

import os
import shlex
import shutil
from collections.abc import Mapping
from itertools import takewhile

from ..errors import WrongUse
from ..protocol import slurm

# It names the job's nodes itself, since no real one knows of them. Other uses are not its own.
SCONTROL = """\
case "$1 $2" in
"show hostname"*) printf '%s\\n' "${3:-$SLURM_JOB_NODELIST}" | tr , '\\n' ;;
"show job"*) echo "JobId=$SLURM_JOB_ID JobName=$SLURM_JOB_NAME JobState=RUNNING" \\
    "NodeList=$SLURM_JOB_NODELIST BatchHost=$SLURMD_NODENAME WorkDir=$SLURM_SUBMIT_DIR" ;;
esac"""
_NVIDIA_SMI = """() { local n
    for ((n = 0; n < ${SLURM_GPUS_ON_NODE:-0}; n++)); do
        case "$*" in
        *-L* | *--list-gpus*) echo "GPU $n: stand-in" ;;
        *=count*) echo "$SLURM_GPUS_ON_NODE" ;;
        *--query-gpu*) echo "$n" ;;
        esac
    done; }"""


def directives(name: str, text: str) -> slurm.Options | None:
    """The `#SBATCH` options, which Slurm reads up to the first command. None if there are none."""
    head = takewhile(lambda line: line.lstrip()[:1] in ("", "#"), text.splitlines())
    lines = [line.removeprefix("#SBATCH") for line in head if line.startswith("#SBATCH")]
    options: slurm.Options = {}
    for line in lines:
        try:
            options.update(slurm.split(shlex.split(line, comments=True))[0])
        except ValueError as error:
            raise WrongUse(f"{name}: cannot read `#SBATCH{line}`: {error}") from error
    return options if lines else None


def of_allocation(variables: Mapping[str, str]) -> slurm.Options | None:
    """Where ddpdoctor itself runs in a Slurm job, srun would start as many tasks as that has."""
    if "SLURM_JOB_ID" not in variables:
        return None
    names = {
        "nodes": "JOB_NUM_NODES",
        "ntasks": "NTASKS",
        "ntasks-per-node": "NTASKS_PER_NODE",
        "gpus-per-node": "GPUS_ON_NODE",
        "cpus-per-task": "CPUS_PER_TASK",
    }
    return {option: variables.get(f"SLURM_{name}", "") for option, name in names.items()}


def variables(options: slurm.Options) -> dict[str, str]:
    found = {**slurm.job_variables(options, slurm.shape(options, {})), **slurm.exported(options)}
    if "SLURM_JOB_GPUS" in found and "CUDA_VISIBLE_DEVICES" not in os.environ:
        found["CUDA_VISIBLE_DEVICES"] = found["SLURM_JOB_GPUS"]
    return found


def missing_commands() -> dict[str, str]:
    """What a compute node has and this machine lacks, as bash functions: Python sees none."""
    functions = {"nvidia-smi": _NVIDIA_SMI, "module": "() { :; }"}
    return {
        f"BASH_FUNC_{name}%%": body
        for name, body in functions.items()
        if not shutil.which(name) and not any(v.startswith(f"BASH_FUNC_{name}") for v in os.environ)
    }
