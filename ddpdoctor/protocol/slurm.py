"""The options of sbatch and srun, and the variables that Slurm derives from them."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass

from .seat import USUAL_NODE

Options = dict[str, str]
_SHORT = {
    "A": "account", "a": "array", "c": "cpus-per-task", "D": "chdir", "G": "gpus",
    "J": "job-name", "N": "nodes", "n": "ntasks", "p": "partition", "q": "qos",
}  # fmt: skip
_LONG = (*_SHORT.values(), "ntasks-per-node", "gpus-per-node", "gpus-per-task")
_SWITCH = re.compile(
    r"-[EHkKlOQsuvXZ]|--(label|unbuffered|exclusive|exact|over\w+|pty|verbose|quiet|parsable|hold"
    r"|kill-on-bad-exit|no-.+|preserve-env|contiguous|spread-job|use-min-nodes|resv-ports|requeue|)"
)
_STARTS_A_JOB = re.compile(
    r"python[\d.]*|bash|sh|torchrun|accelerate|deepspeed|uv|conda|pixi|poetry|.+\.(sh|sbatch|slurm)"
)
# Slurm's own numbers end below this one, so it names no real job.
_JOB_ID = "70001234"


def starts_a_job(word: str) -> bool:
    return not word.startswith("-") and bool(_STARTS_A_JOB.fullmatch(os.path.basename(word)))


def split(words: list[str]) -> tuple[Options, list[str]]:
    """The options, under their long names, and the command that follows them."""
    options: Options = {}
    while words and words[0].startswith("-"):
        word, *words = words
        if word.startswith("--"):
            name, has_value, value = word[2:].partition("=")
        else:
            name, has_value, value = _SHORT.get(word[1:2], word), word[2:], word[2:].lstrip("=")
        is_switch = has_value or _SWITCH.fullmatch(word) or not words or words[0].startswith("-")
        if not is_switch and (name in _LONG or not starts_a_job(words[0])):
            value, *words = words
        options[_full_name(name)] = value
    return options, words


def _full_name(name: str) -> str:
    """Any unambiguous beginning of an option will do."""
    found = [known for known in _LONG if known.startswith(name)]
    if name == "tasks-per-node":
        return "ntasks-per-node"
    return found[0] if len(found) == 1 else name


def _count(text: str | None) -> int:
    """The number that ends `8`, `a100:8` or `2-4`; 0 if there is none."""
    found = re.search(r"(?:^|[:-])(\d+)$", text or "")
    return int(found[1]) if found else 0


@dataclass(frozen=True)
class Shape:
    nodes: int
    tasks: int
    # 0 where the options do not say.
    gpus_per_node: int = 0
    gpus_per_task: int = 0

    @property
    def tasks_per_node(self) -> int:
        return math.ceil(self.tasks / self.nodes)


def shape(options: Options, allocation: Mapping[str, str]) -> Shape:
    """`allocation` holds the variables of the job in which srun is called, if there is one."""

    def given(name: str, variable: str) -> int:
        return _count(options.get(name)) or _count(allocation.get(f"SLURM_{variable}"))

    nodes, gpus = given("nodes", "JOB_NUM_NODES"), _count(options.get("gpus"))
    per_node = given("ntasks-per-node", "NTASKS_PER_NODE")
    per_task = given("gpus-per-task", "GPUS_PER_TASK")
    resources = [r for r in options.get("gres", "").split(",") if r.startswith("gpu")]
    on_node = sum(_count(r) or 1 for r in resources) or given("gpus-per-node", "GPUS_ON_NODE")
    tasks = _count(options.get("ntasks")) or (per_task and gpus // per_task) or per_node * nodes
    tasks = tasks or per_node or _count(allocation.get("SLURM_NTASKS")) or nodes or 1
    if per_node or not nodes:
        nodes = math.ceil(tasks / (per_node or on_node or USUAL_NODE))
    nodes = min(nodes, tasks)
    on_node = on_node or gpus // nodes or per_task * math.ceil(tasks / nodes)
    return Shape(nodes, tasks, on_node, per_task)


def host_name(node: int) -> str:
    """On loopback, so that a script that calls its first node reaches no other machine."""
    return f"127.0.{(node + 1) // 256}.{(node + 1) % 256}"


def size_variables(nodes: int, tasks: int) -> dict[str, str]:
    per_node = math.ceil(tasks / nodes)
    hosts = ",".join(map(host_name, range(nodes)))
    found = {
        **dict.fromkeys(("NNODES", "JOB_NUM_NODES"), nodes),
        **dict.fromkeys(("NTASKS", "NPROCS"), tasks),
        **dict.fromkeys(("NODELIST", "JOB_NODELIST"), hosts),
        "NTASKS_PER_NODE": per_node,
        "TASKS_PER_NODE": f"{per_node}(x{nodes})" if nodes > 1 else per_node,
    }
    return {f"SLURM_{name}": str(value) for name, value in found.items()}


def job_variables(options: Options, job: Shape) -> dict[str, str]:
    """What a batch script finds set. In doubt a variable is there, since sites add defaults."""
    cpus = _count(options.get("cpus-per-task")) or 1
    found: dict[str, object] = {
        **dict.fromkeys(("JOB_ID", "JOBID"), _JOB_ID),
        **dict.fromkeys(("PROCID", "LOCALID", "NODEID", "GTIDS"), 0),
        **dict.fromkeys(("CPUS_ON_NODE", "JOB_CPUS_PER_NODE"), cpus * job.tasks_per_node),
        **{f"JOB_{n.upper()}": options.get(n, "default") for n in ("partition", "account", "qos")},
        "JOB_NAME": options.get("job-name", "job"),
        "JOB_USER": os.environ.get("USER", "user"),
        "CLUSTER_NAME": "cluster",
        "CPUS_PER_TASK": cpus,
        "SUBMIT_DIR": os.getcwd(),
        "SUBMIT_HOST": host_name(0),
        "LAUNCH_NODE_IPADDR": host_name(0),
    }
    if job.gpus_per_node:
        found.update(dict.fromkeys(("GPUS_ON_NODE", "GPUS_PER_NODE"), job.gpus_per_node))
        found["GPUS"] = job.gpus_per_node * job.nodes
        found["JOB_GPUS"] = ",".join(map(str, range(job.gpus_per_node)))
    if job.gpus_per_task:
        found["GPUS_PER_TASK"] = job.gpus_per_task
    for option, name in (("mem", "MEM_PER_NODE"), ("mem-per-cpu", "MEM_PER_CPU")):
        if size := re.fullmatch(r"(\d+)([KMGT]?)B?", options.get(option, "").upper()):
            found[name] = (int(size[1]) << 10 * "KMGT".index(size[2] or "M")) >> 10
    found.update(_array_variables(options.get("array", "")))
    named = {f"SLURM_{name}": str(value) for name, value in found.items()}
    return {**named, **size_variables(job.nodes, job.tasks), "SLURMD_NODENAME": host_name(0)}


def _array_variables(text: str) -> dict[str, object]:
    """Those of the array's first task."""
    parts = re.findall(r"(\d+)(?:-(\d+))?(?::([1-9]\d*))?", text.partition("%")[0])
    numbers = [n for a, b, step in parts for n in range(int(a), int(b or a) + 1, int(step or 1))]
    if not numbers:
        return {}
    tasks = {"ID": numbers[0], "MIN": min(numbers), "MAX": max(numbers), "COUNT": len(numbers)}
    tasks["STEP"] = int(parts[0][2] or 1)
    return {"ARRAY_JOB_ID": _JOB_ID, **{f"ARRAY_TASK_{n}": value for n, value in tasks.items()}}


def exported(options: Options) -> dict[str, str]:
    """The variables in `--export=ALL,SEED=1`."""
    pairs = (item.partition("=") for item in options.get("export", "").split(","))
    return {name: value for name, has_value, value in pairs if has_value}
