"""DeepSpeed's launcher. Its engine has not been tried."""

from __future__ import annotations

from ..core.integration import Integration
from ..devices import limits
from ..launch import lines
from ..launch.lines import Launcher, Line
from ..shortening import library_loops
from ..training import collectives


def _read_line(line: Line, name: str) -> None:
    given = lines.number(line.options, "num_gpus", "num_accelerators")
    line.per_node = given or lines.listed(line.options, "include")
    line.rank_argument = "" if "no_local_rank" in line.options else "--local_rank={}"


_LAUNCHER = Launcher(
    ("deepspeed", "deepspeed.launcher.runner"),
    _read_line,
    "force_multi|save_pid|bind_cores_to_rank|elastic_training",
)


INTEGRATION = Integration(
    "deepspeed",
    tells={
        lines.LAUNCHERS: [_LAUNCHER],
        limits.KERNEL_FOLDERS: ["deepspeed/ops"],
        library_loops.LEFT_ALONE: ["deepspeed"],
        collectives.SHARDED_MARKS: ["ds_id"],
    },
)
