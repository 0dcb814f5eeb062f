"""Whether ddpdoctor itself is one of several that torchrun or srun has started."""

from __future__ import annotations

import os

from ..protocol.plan import Launch


def launch_of_this_process() -> Launch | None:
    """A cluster's shells often have RANK set too, so only torchrun's own mark counts."""
    size = int(os.environ.get("WORLD_SIZE") or 1) if "TORCHELASTIC_RUN_ID" in os.environ else 1
    if size < 2:
        return None
    rank = int(os.environ["RANK"])
    return Launch(
        os.environ["MASTER_ADDR"],
        int(os.environ["MASTER_PORT"]),
        rank,
        size,
        hosts_store=rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True",
        run=f"{os.environ['TORCHELASTIC_RUN_ID']}-{os.environ.get('TORCHELASTIC_RESTART_COUNT')}",
    )


def ranks_on_this_node() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE") or 1)


def is_spare_slurm_task() -> bool:
    """Under srun, one doctor on each node is enough: it starts its own ranks."""
    return os.environ.get("SLURM_LOCALID", "0") != "0" and launch_of_this_process() is None
