"""Notice ranks that share one model: they rightly take the same data and hold other weights."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

from ..evidence.job import Subgroup
from . import state
from .hooks import when_imported, wrap

Call = Callable[..., Any]
_MODEL_AXIS = re.compile(r"([tpcsm]p|tensor|model|pipe(line)?|context|sequence)(_\w+)?", re.I)


def _new_group(real: Call, /, *args: Any, **kwargs: Any) -> Any:
    ranks = args[0] if args else kwargs.get("ranks")
    if ranks is not None and len(ranks) < state.world_size:
        state.emit(Subgroup())
    return real(*args, **kwargs)


def _splitting_the_model(real: Call, /, *args: Any, **kwargs: Any) -> Any:
    state.emit(Subgroup())
    return real(*args, **kwargs)


def _device_mesh(real: Call, /, *args: Any, **kwargs: Any) -> None:
    """With two ranks, the group that shares a model is all of them."""
    real(*args, **kwargs)
    names, sizes = kwargs.get("mesh_dim_names") or (), getattr(args[0], "shape", ())
    if any(_MODEL_AXIS.fullmatch(name) and size > 1 for name, size in zip(names, sizes)):
        state.emit(Subgroup())


def install() -> None:
    when_imported(
        "torch.distributed.distributed_c10d", lambda module: wrap(module, "new_group", _new_group)
    )
    when_imported(
        "torch.distributed.device_mesh",
        lambda module: wrap(module.DeviceMesh, "__init__", _device_mesh),
    )
    when_imported(
        "torch.distributed.tensor.parallel.api",
        lambda module: wrap(module, "parallelize_module", _splitting_the_model),
    )
    when_imported(
        "torch.distributed.pipelining.stage",
        lambda module: wrap(module.PipelineStage, "__init__", _splitting_the_model),
    )
