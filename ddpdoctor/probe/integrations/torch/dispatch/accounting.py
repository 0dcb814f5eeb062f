"""Tell the ledger which of torch's storages would be on the device."""

from __future__ import annotations

import itertools
from typing import Any

import torch

from .....evidence.full_size import Part
from ....core import patching
from ....core.patching import Call, wrap
from ....core.process import process
from ....introspect import values
from ....memory import keeping
from ....memory.forecast import forecast, ledger
from ....memory.ledger import Block
from ..stand_in import marks
from . import doing
from .operators import Args, Kwargs, Operator, is_dense, tensors_in

_ENTRY = "_stand_in_memory"


class _Entry:
    """An attribute of a storage, which goes when that does."""

    __slots__ = ("block",)

    def __init__(self, block: Block) -> None:
        self.block = block

    def __del__(self, remove: Any = ledger.remove) -> None:
        remove(self.block)


def _block(storage: Any) -> Block | None:
    entry = getattr(storage, _ENTRY, None)
    return None if entry is None else entry.block


def block_of(tensor: Any) -> Block | None:
    return _block(marks.storage_of(getattr(tensor, "_local_tensor", tensor)))


def _enter(storage: Any, part: Part, is_float32: bool = False) -> None:
    setattr(storage, _ENTRY, _Entry(ledger.add(storage.nbytes(), part, is_float32)))


def _part_of_result(sources: list[Block]) -> Part:
    """What is made of weights alone, as autocast's copies are, does not grow with the batch."""
    if doing.now.part is not None:
        return doing.now.part
    is_of_batch = any(block.part == "activations" for block in sources)
    return "activations" if is_of_batch or (doing.now.runs_model and not sources) else "other"


def note_results(
    operator: Operator, args: Args, kwargs: Kwargs, inputs: list[Any], result: Any
) -> None:
    now = doing.now
    if now.on_device is False or now.is_uncounted:
        return
    sources = [block for t in inputs if (block := _block(t.untyped_storage())) is not None]
    if not (sources or now.on_device):
        return
    if operator.name == "bernoulli_" and len(args) > 1 and sources and type(args[1]) is float:
        # The CPU's dropout keeps its mask in the input's type, and a GPU's in one byte.
        ledger.resize(sources[0], min(sources[0].size, args[0].numel()))
    for output in filter(is_dense, tensors_in((result,))):
        storage = output.untyped_storage()
        if (block := _block(storage)) is not None:
            if "out" in kwargs:
                ledger.resize(block, storage.nbytes())
        elif not any(storage is tensor.untyped_storage() for tensor in inputs):
            _enter(storage, _part_of_result(sources), output.dtype is torch.float32)


def _note_placed(storage: Any, is_on_device: bool) -> None:
    """The stand-in has the last word on where a storage is."""
    if not is_on_device:
        vars(storage).pop(_ENTRY, None)
    elif _block(storage) is None and _has_memory(storage) and not process.is_loading():
        _enter(storage, _part_of_result([]))


def _has_memory(storage: Any) -> bool:
    """That of a tensor subclass, such as DTensor, only has a size."""
    try:
        return bool(storage.data_ptr())
    except RuntimeError:
        return False


def _resize(real: Call, storage: Any, size: int) -> Any:
    """FSDP frees a gathered layer so."""
    if (block := _block(storage)) is not None:
        ledger.resize(block, size)
    return real(storage, size)


def is_any_on_device(tensors: Any) -> bool:
    with values.unobserved():
        return forecast.is_on and any(map(block_of, tensors_in((tensors,))))


def _holds_new_block(value: Any, made_before: int) -> bool | None:
    if not issubclass(type(value), torch.Tensor):
        return None
    with values.unobserved():
        block = block_of(value)
        return value.grad_fn is not None or (block is not None and block.born > made_before)


def _with_buckets(real: Call, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    """DDP's reducer makes them in native code, at first and again after the first step."""
    is_placed = is_any_on_device(list(itertools.islice(model.parameters(), 1)))
    with doing.meanwhile(on_device=is_placed or None, part="gradients"):
        return real(model, *args, **kwargs)


def _offloading(real: Call, hooks: Any, /, *args: Any, **kwargs: Any) -> None:
    """torch takes the activations to be on the CPU already, and would keep them as they are."""
    real(hooks, *args, **kwargs)
    pack = hooks.pack_hook

    def pack_copy(tensor: Any) -> Any:
        with doing.meanwhile(on_device=False), values.unobserved():
            return pack(tensor.detach().clone())

    hooks.pack_hook = pack_copy


def start() -> None:
    marks.PLACED.add(_note_placed)
    keeping.HOLDS_NEW_BLOCK.add(_holds_new_block)
    fsdp = "torch.distributed.fsdp"
    patching.install(
        wrap("torch", "UntypedStorage.resize_", _resize),
        wrap("torch", "autograd.graph.save_on_cpu.__init__", _offloading),
        wrap("torch", "nn.parallel.DistributedDataParallel._ddp_init_helper", _with_buckets),
        wrap("torch", "nn.parallel.DistributedDataParallel._pre_forward", _with_buckets),
        wrap(
            f"{fsdp}.fully_sharded_data_parallel",
            "FullyShardedDataParallel.__init__",
            forecast.sharding,
        ),
        wrap("torch.distributed.device_mesh", "DeviceMesh.__init__", forecast.sharding),
        wrap(
            "torch.distributed.optim.zero_redundancy_optimizer",
            "ZeroRedundancyOptimizer.__init__",
            forecast.sharding,
        ),
        library="torch",
    )
