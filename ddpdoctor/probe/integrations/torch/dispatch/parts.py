"""Tell the forecast what each block of device memory is for, and what the model's layers keep."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Iterator
from typing import Any

import torch

from .....evidence.full_size import Part
from ....core import events, patching
from ....core.patching import Call, wrap
from ....core.process import process
from ....introspect import values
from ....memory.forecast import LABELLING, forecast, ledger
from . import doing
from .accounting import block_of
from .operators import Args, Kwargs, tensors_in

_SHAPES_SHOWN = 3
# Not the parameters themselves: torch cannot swap a tensor to which there is a weak reference.
_layers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_optimizers: weakref.WeakSet[Any] = weakref.WeakSet()


def _label(tensors: Any, part: Part) -> None:
    with values.unobserved():
        for tensor in tensors:
            if isinstance(tensor, torch.Tensor) and (block := block_of(tensor)) is not None:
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
        # While `torch.jit.trace` runs, a size is a tensor.
        shapes = [list(map(operator.index, tensor.shape)) for tensor in batch if tensor.dim()]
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
        outputs = {block_of(tensor) for tensor in tensors_in((output,))}
    passed_on = sum(block.size for block in outputs if block)
    forecast.note_layer(type(layer).__name__, ledger.total - before - passed_on)
    return output


def start() -> None:
    LABELLING.add(_label_all)
    events.before_step.add(_before_step)
    events.after_step.add(_after_step)
    patching.install(wrap("torch", "nn.Module.__setstate__", _copied), library="torch")
