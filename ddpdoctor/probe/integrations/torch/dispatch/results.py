"""Note what each kernel leaves behind: a write, random numbers, or the first NaN or Inf."""

from __future__ import annotations

import math
import sys
from typing import Any

import torch

from .....evidence.base import Frame
from .....evidence.training import MadeBy, NonFinite
from ....core import frames
from ....core.process import process
from ....training.counters import counters
from ....training.fed import fed
from ..learning import hooks
from ..learning.losses import MADE_BY
from ..learning.reading import WRITES
from .operators import Args, Kwargs, Operator, is_dense, tensors_in

_MOST_LINES = 100_000
# The user's line of each node of autograd's graph, by the node's number.
_lines: dict[int, tuple[str, int, str]] = {}


def note(operator: Operator, args: Args, kwargs: Kwargs, inputs: list[Any], result: Any) -> None:
    plan = process.plan
    if plan.command != "rehearse":
        return
    written = operator.written(args, kwargs)
    for tensor in written:
        storage = tensor.untyped_storage()
        setattr(storage, WRITES, getattr(storage, WRITES, 0) + 1)
    if operator.draws:
        hooks.note_draw(operator.name)
    if plan.shape_only or plan.side_run or operator.is_collective or "empty" in operator.name:
        return
    if counters.loaders_running or process.is_loading_in_this_thread():
        return  # it shows as data, where the batch is known
    if any(tensor.requires_grad for tensor in inputs) and torch.is_grad_enabled():
        if len(_lines) > _MOST_LINES:
            _lines.clear()
        if (node := torch._C._autograd._get_sequence_nr() - 1) not in _lines:
            _lines[node] = frames.user_line(sys._getframe())
    for output in written or tensors_in((result,)):
        if _holds_floats(output):
            _trace(operator, output, inputs, written)


def _holds_floats(tensor: Any) -> bool:
    is_float = tensor.is_floating_point() and tensor.element_size() > 1
    return is_float and is_dense(tensor) and tensor.untyped_storage().nbytes() > 0


def _non_finite(tensor: Any) -> NonFinite | None:
    tensor = tensor.detach() if tensor.requires_grad else tensor
    if math.isfinite(tensor.sum().item()):
        return None
    return "NaN" if tensor.isnan().any() else "Inf" if tensor.isinf().any() else None


def _trace(operator: Operator, output: Any, inputs: list[Any], written: list[Any]) -> None:
    storage, value = output.untyped_storage(), _non_finite(output)
    if value is None:
        if hasattr(storage, MADE_BY) and output.numel() * output.element_size() == storage.nbytes():
            delattr(storage, MADE_BY)
        return
    causes = [
        cause
        for tensor in filter(_holds_floats, inputs)
        if (cause := _cause_in(tensor, operator, any(tensor is each for each in written)))
    ]
    causes.sort(key=lambda cause: (cause.value != value, cause.how in ("data", "weight")))
    if causes and causes[0].value == value:
        setattr(storage, MADE_BY, causes[0])
    else:
        made_by = _made_here(operator, output, value)
        made_by.out_of = next(iter(causes), None)
        setattr(storage, MADE_BY, made_by)


def _cause_in(tensor: Any, operator: Operator, is_overwritten: bool) -> MadeBy | None:
    known: MadeBy | None = getattr(tensor.untyped_storage(), MADE_BY, None)
    if is_overwritten:
        return known
    value = _non_finite(tensor)
    if value is None or (known and known.value == value):
        return known if value else None
    arrived = _made_here(operator, tensor, value)
    arrived.how = "weight" if isinstance(tensor, torch.nn.Parameter) else "data"
    if arrived.how == "data" and tensor.shape[:1] == (len(arrived.indexes),):
        is_sound = tensor.detach().isfinite().reshape(len(tensor), -1).all(1).tolist()
        arrived.indexes = [index for index, ok in zip(arrived.indexes, is_sound) if not ok]
    return arrived


def _made_here(operator: Operator, tensor: Any, value: NonFinite) -> MadeBy:
    name = operator.name.removeprefix("_foreach").strip("_").removesuffix("_forward")
    node, line = torch._C._current_autograd_node(), frames.user_line(sys._getframe())
    if node is not None:
        name, line = node.name(), _lines.get(node._sequence_nr(), line)
    place: Frame | None = frames.frame_at(*line) if line[0] else None
    dtype = str(tensor.dtype).removeprefix("torch.")
    made_by = MadeBy(value, name, place, counters.steps, "backward" if node else "forward", dtype)
    made_by.loader, made_by.indexes = fed.samples_in_use()
    return made_by
