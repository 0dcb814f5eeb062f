"""PaddlePaddle. Importing this package does not import it."""

from __future__ import annotations

from ...core import attribution, events, import_hooks, stack_dumps
from ...core.integration import Integration
from ...core.patching import Patch, wrap
from ...core.process import process
from ...devices import visible
from ...introspect import value_types
from ...launch import launcher, lines, rendezvous
from ...launch.lines import Launcher, Line
from ...lifecycle import children, crashes
from ...loaders import adapters
from ...scan import selection
from ...shortening import library_loops
from ...training import checkpoints, first_step
from . import convolutions, job, loaders, tensors


def _read_line(name: str, words: list[str]) -> Line:
    line = lines.split(words)
    options = line.options
    line.per_node = lines.number(options, "nproc_per_node") or lines.listed(
        options, "gpus", "devices"
    )
    line.per_node = line.per_node or visible.on_real_node() or None
    line.nodes = lines.listed(options, "ips") or lines.number(options, "nnodes") or 1
    return line


def _rank_variables(rank: int, ranks: int) -> dict[str, object]:
    address = rendezvous.LOOPBACK
    # Ranks whose peers are made up never listen, and there may be thousands.
    names = [0] * ranks if process.plan.makes_up_peers else range(ranks)
    endpoints = [f"{address}:{rendezvous.port_for(f'rank-{n}')}" for n in names]
    return {
        "PADDLE_MASTER": f"{address}:{rendezvous.port_for('launcher')}",
        "PADDLE_DISTRI_BACKEND": "gloo",
        "PADDLE_CURRENT_ENDPOINT": endpoints[rank],
        "PADDLE_TRAINER_ENDPOINTS": ",".join(endpoints),
        "PADDLE_TRAINER_ID": rank,
        "PADDLE_TRAINERS_NUM": ranks,
    }


_SAMPLERS = ("Sequence", "Random", "WeightedRandom", "DistributedBatch")

INTEGRATION = Integration(
    "paddle",
    "3.3",
    is_framework=True,
    patches={
        # Importing Paddle takes the handlers of the fatal signals.
        "script": [
            Patch("paddle", "stack dumps after Paddle's import", lambda _: stack_dumps.arm())
        ],
        "launch": job.LAUNCH_PATCHES,
        "devices": [*job.DEVICE_PATCHES, *convolutions.PATCHES],
        "loaders": loaders.PATCHES,
        "first-step": [wrap("paddle", "Tensor.backward", first_step.backward)],
        "training": job.TRAINING_PATCHES,
    },
    tells={
        import_hooks.LARGE_PACKAGES: ["paddle"],
        attribution.EXPLAINERS: [job.explain],
        value_types.ARRAYS: [tensors.Tensor()],
        lines.LAUNCHERS: [Launcher(("paddle.distributed.launch", "fleetrun"), _read_line)],
        launcher.RANK_VARIABLES: [_rank_variables],
        # Paddle loads in a thread, and its main thread then hangs or fails without the cause.
        crashes.VITAL_THREADS: ["/paddle/io/dataloader/"],
        children.WORKER_FUNCTIONS: ["_worker_loop"],
        adapters.ADAPTERS: [loaders.View.adapter],
        selection.STOCK_SAMPLERS: [f"paddle.{name}Sampler" for name in _SAMPLERS],
        checkpoints.EXTENSIONS: [".pdparams"],
        events.after_backward: [convolutions.forget_time],
        library_loops.LEFT_ALONE: ["paddle"],
    },
)
