"""accelerate: its launcher, and the loader that `prepare` builds from the user's."""

from __future__ import annotations

import importlib
import importlib.util
import os
import re
from typing import Any

from ..core.integration import Integration
from ..core.patching import wrap
from ..devices import visible
from ..launch import lines, rendezvous
from ..launch.lines import BadLine, Launcher, Line
from ..loaders import tracked_loader
from ..loaders.tracked_loader import Rebuilder
from ..scan import selection
from ..shortening import library_loops
from ..training import collectives

_SWITCHES = r"cpu|tpu|multi_gpu|same_network|enable_cpu_affinity|dynamo_use_\w+|downcast_bf16|ipex"


def _by_its_parser(words: list[str]) -> Line:
    launch = importlib.import_module("accelerate.commands.launch")
    found = lines.parsed(launch.launch_command_parser(), words)
    given, port = found.num_processes, found.main_process_port
    try:
        found, saved, is_precision_saved = launch._validate_launch_command(found)
        line = Line(found.training_script, found.training_script_args, lines.options_in(found))
        line.variables = _settings(launch, found, saved, is_precision_saved)
    except (OSError, ValueError) as error:
        raise BadLine(str(error)) from error
    line.port = port
    if given is None and saved is None:  # it has counted this machine's devices
        del line.options["num_processes"]
    return line


def _settings(launch: Any, found: Any, saved: Any, is_precision_saved: bool) -> dict[str, str]:
    """The variables that carry FSDP, DeepSpeed and mixed precision to the ranks."""
    # It would try the job's port, and read the files of a job on several nodes.
    found.main_process_port, found.num_machines = rendezvous.port_for("launcher"), 1
    if found.cpu or getattr(found, "use_cpu", False):
        found.mpirun_hostfile, found.num_processes = None, 1
        environment = launch.prepare_simple_launcher_cmd_env(found)[1]
    elif found.use_deepspeed:
        fields = [*(saved.deepspeed_config if saved else ())]
        fields += ["mixed_precision"] * is_precision_saved
        found.deepspeed_fields_from_accelerate_config = ",".join(fields)
        environment = launch.prepare_deepspeed_cmd_env(found)[1]
    else:
        environment = launch.prepare_multi_gpu_env(found)
    return {name: value for name, value in environment.items() if os.environ.get(name) != value}


def _default_configuration() -> str:
    cache = os.environ.get("XDG_CACHE_HOME", "~/.cache")
    home = os.path.expanduser(os.environ.get("HF_HOME", f"{cache}/huggingface"))
    path = f"{home}/accelerate/default_config.yaml"
    return path if os.path.isfile(path) else ""


def _without_it(words: list[str]) -> Line:
    """A script that does not import accelerate needs only its ranks."""
    line = lines.split(words, _SWITCHES)
    line.port = lines.number(line.options, "main_process_port")
    path = line.options.get("config_file") or _default_configuration()
    text = "\n".join(lines.read(path) if path else ())
    saved = re.findall(r"""^\s*"?(num_\w+)"?:\s*['"]?(\d+)""", text, re.M)
    line.options = {**dict(saved), **line.options}
    return line


def _read(name: str, words: list[str]) -> Line:
    line = _by_its_parser(words) if importlib.util.find_spec("accelerate") else _without_it(words)
    line.nodes = lines.number(line.options, "num_machines") or 1
    line.devices_per_node = visible.on_real_node()
    total = lines.number(line.options, "num_processes") or line.devices_per_node
    line.per_node = max(1, total // line.nodes) if total else None
    return line


_LAUNCHER = Launcher(
    ("accelerate launch", "accelerate-launch", "accelerate.commands.launch"), _read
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
