"""torchrun's command line, and its variables."""

from __future__ import annotations

import importlib
import os

from ...devices import visible
from ...launch import lines
from ...launch.lines import Launcher, Line

_OLD = "torch.distributed.launch"
_SWITCHES = "standalone|run_path|virtual_local_rank"
# torchrun's parser takes seconds to import, so a line of these alone is read without it.
_PLAIN_OPTIONS = {
    "nnodes", "nproc_per_node", "node_rank", "master_addr", "master_port", "standalone", "m",
    "module", "no_python", "use_env", "rdzv_backend", "rdzv_endpoint", "rdzv_id", "max_restarts",
}  # fmt: skip
_ONE_FOR_EACH_DEVICE = ("gpu", "auto", "xpu", "npu")


def _by_its_parser(name: str, words: list[str]) -> Line:
    """It knows the beginnings of options, and reads PET_* variables."""
    parser = importlib.import_module("torch.distributed.run").get_args_parser()
    if name == _OLD:
        parser.add_argument("--use-env", "--use_env", action="store_true")
    found = lines.parsed(parser, words)
    options = lines.options_in(found)
    if found.master_port == parser.get_default("master_port"):
        options["master_port"] = os.environ.get("PET_MASTER_PORT", "")
    return Line(found.training_script, found.training_script_args, options)


def _read(name: str, words: list[str]) -> Line:
    try:
        line = lines.split(words, _SWITCHES)
    except lines.BadLine:
        line = _by_its_parser(name, words)
    else:
        if line.options.keys() - _PLAIN_OPTIONS or any(n.startswith("PET_") for n in os.environ):
            line = _by_its_parser(name, words)
    options = {"nproc_per_node": "1", **line.options}
    line.nodes, line.devices_per_node = lines.number(options, "nnodes") or 1, visible.on_real_node()
    line.per_node = lines.number(options, "nproc_per_node")
    if options["nproc_per_node"] in _ONE_FOR_EACH_DEVICE:
        line.per_node = line.devices_per_node or None
    line.port = None if "standalone" in options else lines.number(options, "master_port")
    line.rank_argument = "--local-rank={}" if name == _OLD and "use_env" not in options else ""
    return line


def rank_variables(rank: int, ranks: int) -> dict[str, object]:
    return {
        "ROLE_NAME": "default",
        "ROLE_RANK": rank,
        "ROLE_WORLD_SIZE": ranks,
        "TORCHELASTIC_RUN_ID": "ddpdoctor",
        "TORCHELASTIC_RESTART_COUNT": 0,
        "TORCHELASTIC_MAX_RESTARTS": 0,
    }


LAUNCHER = Launcher(("torchrun", "torch.distributed.run", _OLD), _read)
