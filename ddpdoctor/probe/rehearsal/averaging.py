"""Notice local SGD: the ranks' weights rightly differ until the job next averages them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

from ...evidence.rehearsal import AveragesWeights
from .. import state, values
from ..hooks import when_imported, wrap
from . import clock

Call = Callable[..., Any]
_HELPERS = {
    "torch.distributed.algorithms.model_averaging.averagers": "ModelAverager",
    "torch.distributed.algorithms.ddp_comm_hooks.post_localSGD_hook": "PostLocalSGDState",
    "accelerate.local_sgd": "LocalSGD",
}
_addresses: WeakKeyDictionary[Any, set[int]] = WeakKeyDictionary()


def _address(tensor: Any) -> int:
    """0 for one that has no memory of its own, such as a sharded one."""
    try:
        with values.plain_torch():
            return int(tensor.data_ptr())
    except RuntimeError:
        return 0


def _addresses_in(optimizer: Any) -> set[int]:
    return {_address(p) for group in optimizer.param_groups for p in group["params"]} - {0}


def _note_parameters(optimizer: Any) -> None:
    if state.world_size > 1 and optimizer not in _addresses:
        _addresses[optimizer] = _addresses_in(optimizer)


def _all_reduce(real: Call, /, tensor: Any, *args: Any, **kwargs: Any) -> Any:
    address = _address(tensor) if values.is_tensor(tensor) else 0
    for optimizer, addresses in list(_addresses.items()):
        # The memory of a parameter that was moved may have gone to another tensor.
        if address in addresses and address in _addresses_in(optimizer):
            addresses.clear()
            state.emit(AveragesWeights())
    return real(tensor, *args, **kwargs)


def _helper(real: Call, /, *args: Any, **kwargs: Any) -> None:
    real(*args, **kwargs)
    if getattr(args[0], "enabled", True):
        state.emit(AveragesWeights())


def _watch(module: str, kind: str) -> None:
    when_imported(module, lambda found: wrap(getattr(found, kind), "__init__", _helper))


def install() -> None:
    clock.after_step.append(_note_parameters)
    when_imported(
        "torch.distributed.distributed_c10d", lambda c10d: wrap(c10d, "all_reduce", _all_reduce)
    )
    for module, kind in _HELPERS.items():
        _watch(module, kind)
