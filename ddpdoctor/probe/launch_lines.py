"""Read the command lines of the launchers whose place we take."""

from __future__ import annotations

import contextlib
import re
from dataclasses import dataclass, field

_TORCH = ("torchrun", "torch.distributed.run", "torch.distributed.launch")
_ACCELERATE = ("accelerate", "accelerate-launch", "accelerate.commands.launch")
_DEEPSPEED = ("deepspeed", "deepspeed.launcher.runner")
_PADDLE = ("paddle.distributed.launch", "fleetrun")
# Options that take no value. Any other option is taken to have one.
_SWITCHES = re.compile(
    r"standalone|use_\w+|run_path|virtual_local_rank|module|m|no_\w+|cpu|tpu|multi_gpu|debug|quiet"
    r"|q|same_network|enable_cpu_affinity|dynamo_use_\w+|downcast_bf16|force_multi|save_pid"
    r"|bind_cores_to_rank|elastic_training|ipex"
)


class BadLine(Exception):
    pass


@dataclass
class Line:
    script: str
    arguments: list[str]
    options: dict[str, str]
    per_node: int | None = None
    nodes: int = 1
    port: int | None = None
    # What it puts before the script's arguments, with {} for the local rank.
    rank_argument: str = ""
    variables: dict[str, str] = field(default_factory=dict)
    # Something that the real launcher would set up, and we do not.
    left_out: str = ""

    @property
    def is_module(self) -> bool:
        return "module" in self.options or "m" in self.options


def is_launcher(name: str, words: list[str]) -> bool:
    if name == "accelerate":
        return words[:1] == ["launch"]
    return name in (*_TORCH, *_ACCELERATE, *_DEEPSPEED, *_PADDLE)


def _split(words: list[str]) -> Line:
    options, rest = {}, list(words)
    while rest and rest[0].startswith("-"):
        option, has_value, value = rest.pop(0).lstrip("-").partition("=")
        option = option.replace("-", "_")
        if not has_value and not _SWITCHES.fullmatch(option) and option:
            if not rest:
                raise BadLine(f"--{option} needs a value")
            value = rest.pop(0)
        options[option] = value
    if not rest:
        raise BadLine("it names no script")
    return Line(rest[0], rest[1:], options)


def _number(options: dict[str, str], *names: str) -> int | None:
    """The most, where it is a range such as 2:4."""
    texts = (options[name].rpartition(":")[2] for name in names if name in options)
    return next((int(text) for text in texts if text.isdigit() and int(text)), None)


def _listed(options: dict[str, str], *names: str) -> int | None:
    return next((options[name].count(",") + 1 for name in names if name in options), None)


def parse(name: str, words: list[str]) -> Line:
    line = _split(words[1:] if name == "accelerate" else words)
    options = line.options
    line.nodes = _number(options, "nnodes", "num_nodes") or 1
    line.port = (
        None if "standalone" in options else _number(options, "master_port", "main_process_port")
    )
    if name in _ACCELERATE:
        _as_accelerate(line)
    elif name in _DEEPSPEED:
        line.per_node = _number(options, "num_gpus", "num_accelerators") or _listed(
            options, "include"
        )
        line.rank_argument = "" if "no_local_rank" in options else "--local_rank={}"
    elif name in _PADDLE:
        line.per_node = _number(options, "nproc_per_node") or _listed(options, "gpus", "devices")
        line.nodes = _listed(options, "ips") or line.nodes
    else:
        names = [
            option
            for option in options
            if "nproc_per_node".startswith(option) and option[:2] == "np"
        ]
        line.per_node = _number(options, *names) if names else 1
        is_old = name.endswith("launch") and "use_env" not in options
        line.rank_argument = "--local-rank={}" if is_old else ""
    return line


def _as_accelerate(line: Line) -> None:
    saved: dict[str, str] = {}
    with contextlib.suppress(KeyError, OSError), open(line.options["config_file"], "rb") as file:
        text = file.read().decode("utf-8-sig", "replace")
        saved = dict(re.findall(r"""^\s*"?(\w+)"?:\s*['"]?([\w.]+)""", text, re.M))
    options = {**saved, **line.options}
    line.nodes = _number(options, "num_machines") or 1
    total = _number(options, "num_processes")
    line.per_node = total and max(1, total // line.nodes)
    if "cpu" in line.options or saved.get("use_cpu") == "true":
        line.variables["ACCELERATE_USE_CPU"] = "true"
    for setting in ("mixed_precision", "gradient_accumulation_steps"):
        if setting in options:
            line.variables[f"ACCELERATE_{setting.upper()}"] = options[setting]
    for engine in ("deepspeed", "fsdp"):
        if f"use_{engine}" in line.options or saved.get("distributed_type") == engine.upper():
            line.left_out = f"the {engine} settings of accelerate launch"
