"""Notice ranks that share one model: they rightly take the same data and hold other weights."""

from __future__ import annotations

import re
from typing import Any

from ....evidence.job import Subgroup
from ...core.patching import Call, wrap
from ...core.process import process

_MODEL_AXIS = re.compile(r"([tpcsm]p|tensor|model|pipe(line)?|context|sequence)(_\w+)?", re.I)


def _new_group(real: Call, /, *args: Any, **kwargs: Any) -> Any:
    ranks = args[0] if args else kwargs.get("ranks")
    if ranks is not None and len(ranks) < process.world_size:
        process.emit(Subgroup())
    return real(*args, **kwargs)


def _splitting_the_model(real: Call, /, *args: Any, **kwargs: Any) -> Any:
    process.emit(Subgroup())
    return real(*args, **kwargs)


def _device_mesh(real: Call, /, *args: Any, **kwargs: Any) -> None:
    """With only two ranks, a model axis spans them all, so no smaller group would show it."""
    real(*args, **kwargs)
    names, sizes = kwargs.get("mesh_dim_names") or (), getattr(args[0], "shape", ())
    if any(_MODEL_AXIS.fullmatch(name) and size > 1 for name, size in zip(names, sizes)):
        process.emit(Subgroup())


PATCHES = [
    wrap("torch.distributed.distributed_c10d", "new_group", _new_group),
    wrap("torch.distributed.device_mesh", "DeviceMesh.__init__", _device_mesh),
    wrap("torch.distributed.tensor.parallel.api", "parallelize_module", _splitting_the_model),
    wrap("torch.distributed.pipelining.stage", "PipelineStage.__init__", _splitting_the_model),
]
