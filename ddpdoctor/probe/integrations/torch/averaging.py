"""Notice local SGD: the ranks' weights rightly differ until the job next averages them."""

from __future__ import annotations

from typing import Any
from weakref import WeakKeyDictionary

from ....evidence.rehearsal import AveragesWeights
from ...core.patching import Call, wrap
from ...core.process import process
from ...introspect import values
from ...training import collectives
from . import tensors

_addresses: WeakKeyDictionary[Any, set[int]] = WeakKeyDictionary()


def _address(tensor: Any) -> int:
    """0 for one that has no memory of its own, such as a sharded one."""
    try:
        with values.unobserved():
            return int(tensor.data_ptr())
    except RuntimeError:
        return 0


def _addresses_in(optimizer: Any) -> set[int]:
    return {_address(p) for group in optimizer.param_groups for p in group["params"]} - {0}


def note_parameters(optimizer: Any) -> None:
    if process.world_size > 1 and optimizer not in _addresses:
        _addresses[optimizer] = _addresses_in(optimizer)


def _all_reduce(real: Call, /, tensor: Any, *args: Any, **kwargs: Any) -> Any:
    address = _address(tensor) if tensors.is_tensor(tensor) else 0
    for optimizer, addresses in list(_addresses.items()):
        # The memory of a parameter that was moved may have gone to another tensor.
        if address in addresses and address in _addresses_in(optimizer):
            addresses.clear()
            process.emit(AveragesWeights())
    return real(tensor, *args, **kwargs)


_HELPERS = {
    "torch.distributed.algorithms.model_averaging.averagers": "ModelAverager",
    "torch.distributed.algorithms.ddp_comm_hooks.post_localSGD_hook": "PostLocalSGDState",
}
PATCHES = [
    wrap("torch.distributed.distributed_c10d", "all_reduce", _all_reduce),
    *(
        wrap(module, f"{name}.__init__", collectives.noting_averaging)
        for module, name in _HELPERS.items()
    ),
]
