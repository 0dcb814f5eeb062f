"""Decide whether a kernel is the model's heavy work, and if so do without it."""

from __future__ import annotations

from typing import Any

import torch

from ..dispatch import doing, low_precision
from ..dispatch.operators import (
    HEAVY,
    Args,
    Kwargs,
    Operator,
    is_dense,
    is_heavy,
    operator_of,
    tensors_in,
)
from . import made_up, outlines, storages
from .outlines import Outline, Result
from .storages import HOLLOW, MADE_UP, WEIGHT

# Elements from which a new tensor is left empty: in a model, and anywhere on the device.
_LARGE_IN_MODEL, _LARGE_ON_DEVICE = 1 << 22, 1 << 26
_INDEX_BYTES = 8
_MASKS = (torch.bool, torch.uint8)


def run(operator: Operator, args: Args, kwargs: Kwargs, inputs: list[Any]) -> Any:
    if not inputs:
        is_skipped = _is_for_the_model(args, kwargs)
        outline = outlines.of(operator, args, kwargs) if is_skipped else None
        if outline is None:
            return operator.call(*args, **kwargs)
        return skip(operator, args, kwargs, inputs, outline)
    state = max(map(storages.state, inputs))
    is_models = state >= WEIGHT or doing.is_loading_weights() or any(map(_is_learnt, inputs))
    if not is_models:
        return low_precision.run(operator, args, kwargs, inputs)
    if state >= MADE_UP and operator.name in _BY_VALUE:
        return _BY_VALUE[operator.name](operator, args, kwargs, inputs)
    return _run_for_model(operator, args, kwargs, inputs)


def _is_learnt(tensor: Any) -> bool:
    return bool(tensor.requires_grad) or isinstance(tensor, torch.nn.Parameter)


def _is_for_the_model(args: Args, kwargs: Kwargs) -> bool:
    """A new tensor elsewhere may be a dataset, and one of integers may be its labels."""
    count, dtype = outlines.asked_elements(args), kwargs.get("dtype") or torch.float32
    if count <= _LARGE_IN_MODEL or not dtype.is_floating_point:
        return False
    if count > _LARGE_ON_DEVICE and doing.now.on_device:
        return True
    return doing.now.runs_model or doing.is_loading_weights() or doing.is_building_model()


def _run_for_model(operator: Operator, args: Args, kwargs: Kwargs, inputs: list[Any]) -> Any:
    if (
        operator.name in low_precision.MULTIPLYING
        and "out_dtype" not in operator.argument_names
        and _has_unlike_floats(inputs)
    ):
        return _compute(operator, args, kwargs, inputs)
    reads_much = not operator.ignores_values and any(map(_is_much, inputs))
    if reads_much or not _is_surely_light(operator, inputs):
        outline = outlines.of(operator, args, kwargs)
        if outline is not None and (reads_much or outline.is_heavy):
            return skip(operator, args, kwargs, inputs, outline)
    return _compute(operator, args, kwargs, inputs)


def _is_much(tensor: Any) -> bool:
    count = tensor.numel()
    if count > made_up.MOST_POSITIONS and tensor.dtype is torch.int64:
        return storages.state(tensor) == HOLLOW or is_heavy(tensor)
    return count > HEAVY and is_heavy(tensor)


def _is_surely_light(operator: Operator, inputs: list[Any]) -> bool:
    """Of a kernel with light inputs. Asking its meta kernel would take longer than running it."""
    if operator.is_in_place:
        return True
    return operator.is_pointwise and len({t.shape for t in inputs if t.dim()}) <= 1


def _compute(operator: Operator, args: Args, kwargs: Kwargs, inputs: list[Any]) -> Any:
    """A wrong call ends here too, so that it is the real kernel that words the error."""
    if operator.ignores_values or max(map(storages.state, inputs)) < MADE_UP:
        return low_precision.run(operator, args, kwargs, inputs)
    for tensor in inputs:
        made_up.write_out(tensor)
    try:
        result = low_precision.run(operator, args, kwargs, inputs)
    except (RuntimeError, IndexError):
        # It may object to the values, as `cholesky` would; a meta kernel objects to the rest.
        outline = outlines.of(operator, args, kwargs)
        if outline is None or _has_unlike_floats(inputs):
            raise
        return skip(operator, args, kwargs, inputs, outline)
    outputs = {id(t): t for t in (*tensors_in((result,)), *operator.written(args, kwargs))}
    for output in filter(is_dense, outputs.values()):
        storages.set_state(output.untyped_storage(), max(MADE_UP, storages.state(output)))
        made_up.correct(operator, inputs, output)
    return result


def _has_unlike_floats(inputs: list[Any]) -> bool:
    """Meta kernels often let that pass."""
    return len({tensor.dtype for tensor in inputs if tensor.is_floating_point()}) > 1


def skip(
    operator: Operator, args: Args, kwargs: Kwargs, inputs: list[Any], outline: Outline
) -> Any:
    refuse_wrong_indexes(operator, args)

    def make(like: Result) -> Any:
        if like.argument is None:
            return made_up.result(operator, args, kwargs, inputs, like)
        given = inputs[like.argument]
        return given if given.shape == like.shape else given.resize_(like.shape)

    result = outline.build(make)
    note_overwritten(operator.written(args, kwargs))
    return result


def note_overwritten(tensors: list[Any]) -> None:
    """A small one keeps its values, as GradScaler's flag for infinite gradients must."""
    for tensor in tensors:
        if is_heavy(tensor):
            storages.hollow_out(tensor)
        elif storages.state(tensor) != HOLLOW:
            storages.set_state(tensor.untyped_storage(), MADE_UP)


def refuse_wrong_indexes(operator: Operator, args: Args) -> None:
    """Tokens and labels are real, so they can be held against the model's sizes."""
    if operator.name == "embedding":
        count, message, indexes = len(args[0]), "index out of range in self", args[1]
    elif operator.name in ("nll_loss_forward", "nll_loss2d_forward"):
        count, message = args[0].shape[args[0].dim() > 1], "Target {} is out of bounds."
        indexes = args[1]
    else:
        return
    if storages.state(indexes) < MADE_UP:
        is_wrong = (indexes < 0) | (indexes >= count)
        wrong = indexes[
            is_wrong if operator.name == "embedding" else is_wrong & (indexes != args[4])
        ]
        if len(wrong):
            raise IndexError(message.format(int(wrong[0])))


def _index(operator: Operator, args: Args, kwargs: Kwargs, inputs: list[Any]) -> Any:
    """With positions in the place of its masks, the result's shape is known."""
    source, positions = args[0], list[Any]()
    for index in args[1]:
        if index is None or index.dtype not in _MASKS or not index.dim():
            positions.append(index)
            continue
        if index.shape != source.shape[len(positions) :][: index.dim()]:
            return _compute(operator, args, kwargs, inputs)
        made_up.write_out(index)
        positions += index.nonzero().unbind(1)
    if len(positions) == len(args[1]) and all(a is b for a, b in zip(positions, args[1])):
        return _run_for_model(operator, args, kwargs, inputs)
    if not is_heavy(source):
        return _compute(operator, args, kwargs, inputs)
    return _run_for_model(operator, (source, positions), kwargs, tensors_in((source, positions)))


def _masked_select(operator: Operator, args: Args, kwargs: Kwargs, inputs: list[Any]) -> Any:
    if len(inputs) > 2 or not is_heavy(args[0]) or args[1].dtype is not torch.bool:
        return _compute(operator, args, kwargs, inputs)
    source, mask = torch.broadcast_tensors(*args)
    return _index(operator_of(torch.ops.aten.index.Tensor), (source, [mask]), {}, [source, mask])


def _nonzero(operator: Operator, args: Args, kwargs: Kwargs, inputs: list[Any]) -> Any:
    """A detector's scores all pass its threshold, millions of them for each image."""
    mask = args[0]
    is_large = (
        len(inputs) == 1 and mask.dtype is torch.bool and mask.numel() > made_up.MOST_POSITIONS
    )
    if not is_large or not (made_up.is_true_throughout(mask) or mask.all()):
        return _run_for_model(operator, args, kwargs, inputs)
    count, axes = mask.numel(), mask.dim()
    storage = storages.new_hollow(count * axes * _INDEX_BYTES)
    return torch.empty(0, dtype=torch.int64).set_(storage, 0, (count, axes), (1, count))


def _suppress_none(operator: Operator, args: Args, kwargs: Kwargs, inputs: list[Any]) -> Any:
    """Comparing every two of some hundred thousand made-up boxes would take minutes."""
    kept = torch.arange(len(args[0]))
    storages.set_state(kept.untyped_storage(), MADE_UP)
    return kept


_BY_VALUE = {
    "index": _index,
    "masked_select": _masked_select,
    "nonzero": _nonzero,
    "nms": _suppress_none,
}
