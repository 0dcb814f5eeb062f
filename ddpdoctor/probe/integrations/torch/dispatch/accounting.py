"""Tell the ledger which of torch's storages would be on the device, and what each is for."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Iterator
from typing import Any

import torch

from .....evidence.full_size import Part
from ....core import events, patching
from ....core.patching import Call, wrap
from ....core.process import process
from ....introspect import values
from ....memory import keeping
from ....memory.forecast import LABELLING, forecast, ledger
from ....memory.ledger import Block
from ..stand_in import marks
from . import doing
from .operators import Args, Kwargs, Operator, is_dense, tensors_in

_ENTRY = "_stand_in_memory"
_SHAPES_SHOWN = 3
# Not the parameters themselves: torch cannot swap a tensor to which there is a weak reference.
_layers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_optimizers: weakref.WeakSet[Any] = weakref.WeakSet()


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


def _block_of(tensor: Any) -> Block | None:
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
        return forecast.is_on and any(map(_block_of, tensors_in((tensors,))))


def _label(tensors: Any, part: Part) -> None:
    with values.unobserved():
        for tensor in tensors:
            if isinstance(tensor, torch.Tensor) and (block := _block_of(tensor)) is not None:
                block.part = part


def _parameters() -> Iterator[Any]:
    for layer in list(_layers.values()):
        yield from filter(torch.is_tensor, list(vars(layer).get("_parameters", {}).values()))
    for optimizer in list(_optimizers):
        yield from (weight for group in optimizer.param_groups for weight in group["params"])


def _label_all() -> None:
    with values.unobserved():
        parameters = list(_parameters())
        _label([weight.grad for weight in parameters if weight.is_leaf], "gradients")
    _label(parameters, "parameters")
    for optimizer in list(_optimizers):
        for state in list(optimizer.state.values()):
            _label(state.values() if isinstance(state, dict) else (), "optimizer")


def note_layer_with_weights(layer: Any) -> None:
    if forecast.is_on:
        _layers[id(layer)] = layer


def _copied(real: Call, layer: Any, /, *args: Any) -> None:
    real(layer, *args)
    note_layer_with_weights(layer)


def _before_step(optimizer: Any) -> None:
    _optimizers.add(optimizer)
    _label_all()
    doing.now.begin("optimizer")


def _after_step(optimizer: Any) -> None:
    doing.now.begin(None)


def _tensors_among(given: Any) -> list[Any]:
    return [leaf for _, leaf in values.leaves(given) if isinstance(leaf, torch.Tensor)]


def note_model_call(model: Any, args: Args, kwargs: Kwargs) -> None:
    if not forecast.is_on or process.is_in_background():
        return
    doing.now.begin(None)  # an optimizer may call the model, or may have raised
    with values.unobserved():
        batch = [tensor for tensor in _tensors_among((args, kwargs)) if not tensor.is_nested]
        shapes = [list(tensor.shape) for tensor in batch if tensor.dim()]
        _label([t for t in batch if not isinstance(t, torch.nn.Parameter)], "activations")
    forecast.note_forward(shapes[:_SHAPES_SHOWN], model.training, torch.is_grad_enabled())


def call_layer(real: Call, layer: Any, args: Args, kwargs: Kwargs) -> Any:
    """Measure what checkpointing the layer would free."""
    is_block = forecast.is_on and layer._modules and not isinstance(layer, torch.nn.Sequential)
    if not is_block or not torch.is_grad_enabled():
        return real(layer, *args, **kwargs)
    before = ledger.total
    output = real(layer, *args, **kwargs)
    with values.unobserved():
        outputs = {_block_of(tensor) for tensor in tensors_in((output,))}
    passed_on = sum(block.size for block in outputs if block)
    forecast.note_layer(type(layer).__name__, ledger.total - before - passed_on)
    return output


def _holds_new_block(value: Any, made_before: int) -> bool | None:
    if not issubclass(type(value), torch.Tensor):
        return None
    with values.unobserved():
        block = _block_of(value)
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
    if forecast.is_on or process.plan.command != "rehearse":
        return
    forecast.turn_on()
    marks.PLACED.add(_note_placed)
    LABELLING.add(_label_all)
    keeping.HOLDS_NEW_BLOCK.add(_holds_new_block)
    events.before_step.add(_before_step)
    events.after_step.add(_after_step)
    fsdp = "torch.distributed.fsdp"
    patching.install(
        wrap("torch", "UntypedStorage.resize_", _resize),
        wrap("torch", "autograd.graph.save_on_cpu.__init__", _offloading),
        wrap("torch", "nn.Module.__setstate__", _copied),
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
