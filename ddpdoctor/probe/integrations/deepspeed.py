"""DeepSpeed: its launcher, and what its engine needs on the stand-in."""

from __future__ import annotations

import importlib
import importlib.util
import os
from typing import Any

from ...evidence.job import NotExamined
from ..core.integration import Integration
from ..core.patching import Call, wrap
from ..core.process import process
from ..devices import limits, visible
from ..devices.context import context
from ..launch import lines
from ..launch.lines import BadLine, Launcher, Line
from ..memory.forecast import forecast
from ..shortening import library_loops
from ..training import collectives

_SWITCHES = "force_multi|save_pid|bind_cores_to_rank|elastic_training"
_SHORT = {"H": "hostfile", "i": "include", "e": "exclude"}
_DEFAULT_HOSTFILE = "/job/hostfile"
_OPTIMIZER_KERNELS = ("fused_adam", "cpu_adam", "fused_lion", "cpu_lion", "cpu_adagrad")


def _split(words: list[str]) -> Line:
    if importlib.util.find_spec("deepspeed") is None:
        return lines.split(words, _SWITCHES)
    try:
        found = importlib.import_module("deepspeed.launcher.runner").parse_args(words)
    except SystemExit as error:
        raise BadLine("it rejects its options") from error
    return Line(found.user_script, found.user_args, lines.options_in(found))


def _chosen(text: str) -> dict[str, int]:
    """The number of slots that `a@b:0,2` names on each host; 0 for the whole host."""
    parts = (part.partition(":") for part in text.split("@") if part)
    return {host: len(set(slots.split(","))) if slots else 0 for host, _, slots in parts}


def ranks_on_hosts(options: dict[str, str]) -> list[int]:
    """0 for a host whose devices nothing counts."""
    path = options.get("hostfile", _DEFAULT_HOSTFILE)
    hosts = lines.slots(lines.read(path)) if os.path.isfile(path) else {}
    hosts = hosts or {"localhost": visible.on_real_node()}
    if included := _chosen(options.get("include", "")):
        hosts = {host: count or hosts.get(host, 0) for host, count in included.items()}
    for host, count in _chosen(options.get("exclude", "")).items():
        if not count or hosts.get(host) == count:
            hosts.pop(host, None)
        elif hosts.get(host):
            hosts[host] -= count
    per_node = lines.number(options, "num_gpus", "num_accelerators")
    counts = [per_node or count for count in hosts.values()] or [0]
    nodes = lines.number(options, "num_nodes") or len(counts)
    return (counts + counts[-1:] * nodes)[:nodes]


def _read(name: str, words: list[str]) -> Line:
    line = _split(words)
    options = {_SHORT.get(option, option): value for option, value in line.options.items()}
    counts = ranks_on_hosts(options)
    line.nodes = len(counts)
    if all(counts):
        line.per_node, line.total = max(counts), sum(counts)
    is_named = any(word.startswith("--master_port") for word in words)
    line.port = lines.number(options, "master_port") if is_named else None
    line.rank_argument = "" if "no_local_rank" in options else "--local_rank={}"
    return line


class _NotBuilt(RuntimeError):
    pass


class _IdleKernels:
    def __getattr__(self, name: str) -> Call:
        return lambda *args, **kwargs: 0


def _load_kernels(real: Call, builder: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Building them takes minutes, and those for a GPU cannot run."""
    if not context.simulated:
        return real(builder, *args, **kwargs)
    if builder.name not in _OPTIMIZER_KERNELS:
        raise _NotBuilt(f"DeepSpeed's {builder.name} needs a real device")
    if process.claim("deepspeed-optimizer"):
        why = "its kernel was left out on the stand-in, so the weights stayed as they were"
        process.emit(NotExamined("the updates of DeepSpeed's own optimizer", why))
    return _IdleKernels()


def _initialize(real: Call, /, *args: Any, **kwargs: Any) -> Any:
    # It keeps what it offloads in tensors that the stand-in may take to be on the device.
    forecast.savers.add("DeepSpeed's kernels and offloading")
    return forecast.sharding(real, *args, **kwargs)


INTEGRATION = Integration(
    "deepspeed",
    "0.20",
    patches={
        "devices": [
            wrap("deepspeed.ops.op_builder.builder", "OpBuilder.load", _load_kernels),
            wrap("deepspeed", "initialize", _initialize),
        ]
    },
    tells={
        lines.LAUNCHERS: [Launcher(("deepspeed", "deepspeed.launcher.runner"), _read)],
        limits.LACKS: [lambda error: isinstance(error, _NotBuilt)],
        limits.KERNEL_FOLDERS: ["deepspeed/ops"],
        library_loops.LEFT_ALONE: ["deepspeed"],
        collectives.SHARDED_MARKS: ["ds_id"],
    },
)
