"""accelerate: its launcher, and the loader that `prepare` builds from the user's."""

from __future__ import annotations

import contextlib
import re

from ..core.integration import Integration
from ..core.patching import wrap
from ..launch import lines
from ..launch.lines import Launcher, Line
from ..loaders import tracked_loader
from ..loaders.tracked_loader import Rebuilder
from ..scan import selection
from ..shortening import library_loops
from ..training import collectives


def _read_line(line: Line, name: str) -> None:
    saved: dict[str, str] = {}
    with contextlib.suppress(KeyError, OSError), open(line.options["config_file"], "rb") as file:
        text = file.read().decode("utf-8-sig", "replace")
        saved = dict(re.findall(r"""^\s*"?(\w+)"?:\s*['"]?([\w.]+)""", text, re.M))
    options = {**saved, **line.options}
    line.port = lines.number(line.options, "main_process_port")
    line.nodes = lines.number(options, "num_machines") or 1
    total = lines.number(options, "num_processes")
    line.per_node = total and max(1, total // line.nodes)
    if "cpu" in line.options or saved.get("use_cpu") == "true":
        line.variables["ACCELERATE_USE_CPU"] = "true"
    for setting in ("mixed_precision", "gradient_accumulation_steps"):
        if setting in options:
            line.variables[f"ACCELERATE_{setting.upper()}"] = options[setting]
    for engine in ("deepspeed", "fsdp"):
        if f"use_{engine}" in line.options or saved.get("distributed_type") == engine.upper():
            line.left_out = f"the {engine} settings of accelerate launch"


_LAUNCHER = Launcher(
    ("accelerate launch", "accelerate-launch", "accelerate.commands.launch"),
    _read_line,
    r"cpu|tpu|multi_gpu|same_network|enable_cpu_affinity|dynamo_use_\w+|downcast_bf16|ipex",
)


INTEGRATION = Integration(
    "accelerate",
    "1.16",
    patches={
        "training": [
            wrap("accelerate.local_sgd", "LocalSGD.__init__", collectives.noting_averaging)
        ]
    },
    tells={
        lines.LAUNCHERS: [_LAUNCHER],
        tracked_loader.REBUILDERS: [Rebuilder("accelerate", splits_batches=True)],
        selection.STOCK_SAMPLERS: ["accelerate.SeedableRandomSampler"],
        library_loops.LEFT_ALONE: ["accelerate"],
    },
)
