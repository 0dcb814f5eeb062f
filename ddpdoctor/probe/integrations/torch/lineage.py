"""In a scan: follow a batch's fields through the kernels, to the tables and losses they index."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from ....evidence.base import Failure
from ...core import attribution, frames
from ...core.patching import Call, Patch, wrap
from ...core.process import process
from ...core.progress import progress
from ...scan.dealer import dealer
from ...scan.learning import Layer, Origin, learning
from . import provenance, steps
from .learning import reading
from .provenance import origin_of
from .stand_in import marks
from .tensors import is_tensor

_SHORTEST_SEQUENCE = 3
_backward_passes: list[bool] = []
# Positions that were replaced for a batch, with what they held: they may be the model's buffer.
_replaced: list[tuple[Origin, Any, Any]] = []


class _Lookup(NamedTuple):
    indexes: Any
    # How many things they choose from.
    size: int
    low: int = 0
    is_loss: bool = False
    ignore_index: int | None = None
    # Where the indexes are padded rows: how many of each row count.
    lengths: Any = None


def _lookups_of(name: str, args: tuple[Any, ...]) -> Iterator[_Lookup]:
    if name in ("embedding", "_embedding_bag", "_embedding_bag_forward_only"):
        yield _Lookup(args[1], len(args[0]))
    elif name in ("nll_loss_forward", "nll_loss2d_forward"):
        yield _Lookup(args[1], args[0].shape[args[0].dim() > 1], 0, True, args[4])
    elif name in ("_ctc_loss", "_cudnn_ctc_loss"):
        yield _Lookup(args[1], args[0].shape[-1], 0, True, lengths=args[3])
    elif name in ("gather", "scatter", "scatter_add", "index_select") and args[0].dim():
        yield _Lookup(args[2], args[0].shape[args[1]])
    elif name == "index" and all(i is None or i.element_size() > 1 for i in args[1]):  # no mask
        picks = ((indexes, size) for indexes, size in zip(args[1], args[0].shape))
        yield from (
            _Lookup(indexes, size, low=-size) for indexes, size in picks if indexes is not None
        )


def run(kernel: Call, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """In the place of `kernel(func, args, kwargs)`."""
    if not learning.has_batch or process.is_examining() or _is_in_backward_pass():
        return kernel(func, args, kwargs)
    name, origin = func._schema.name.partition("::")[2].removesuffix("_"), None
    with _watching():
        inputs = [t for arg in args for t in (arg if isinstance(arg, (list, tuple)) else (arg,))]
        origins = list(filter(None, map(origin_of, inputs)))
        meets_model = any(getattr(tensor, "requires_grad", False) for tensor in inputs)
        if origins:
            # What several batches have gone into, as a count of their tokens, is the oldest's.
            origin = min(origins, key=lambda each: each.number)
            for loader in {each.loader for each in origins}:
                own = (each for each in origins if each.loader == loader)
                dealer.note_use(min(own, key=lambda each: each.number), meets_model)
        for lookup in _lookups_of(name, args):
            _note_lookup(name, args, lookup)
        if name == "slice" and not origins and not progress.is_past_finish:
            _note_slice(*args)
        origin = None if meets_model else origin
    result = kernel(func, args, kwargs)
    if origin is not None and not (func.is_view and name != "lift_fresh"):
        with _watching():
            made = provenance.derived(name, args, origin)
            for tensor in result if isinstance(result, (list, tuple)) else (result,):
                if tensor is args[0] or origin_of(tensor) is None:
                    provenance.mark(tensor, made)
    return result


def _is_in_backward_pass() -> bool:
    return bool(sys.modules["torch"]._C._current_graph_task_id() != -1)


def _watching() -> AbstractContextManager[None]:
    return attribution.as_gap_if_failing("the limits that the model sets")


def _note_lookup(name: str, args: tuple[Any, ...], lookup: _Lookup) -> None:
    """Learn from it. An index that is not there is replaced, as on a GPU it ends the process."""
    indexes, origin = lookup.indexes, origin_of(lookup.indexes)
    has_values = origin is not None and bool(origin.paths)
    if not (has_values or name == "embedding") or not reading.is_readable(indexes):
        return
    if (origin := origin or dealer.latest) is None:
        return
    if (
        _replaced
        and origin.loader == _replaced[0][0].loader
        and origin.number > _replaced[0][0].number
    ):
        _restore_positions()  # the job has left that batch without a backward pass
    length = 0 if has_values else _length_of_run(indexes)
    if not (has_values or length):
        return
    counting = _within(indexes, lookup.lengths)
    if not progress.is_past_finish and has_values:
        arrived = indexes if counting is None else indexes[counting]
        learning.note_lookup(origin, arrived.cpu(), _layer(name, args[0], lookup))
    elif not progress.is_past_finish:
        if not learning.is_a_length(origin.loader, length):
            return
        room = lookup.size - 1 - int(indexes.max())
        learning.note_positions(origin.loader, _layer(name, args[0], lookup), length, room)
    is_wrong = (indexes < lookup.low) | (indexes >= lookup.size)
    is_wrong &= indexes != lookup.ignore_index if lookup.ignore_index is not None else True
    is_wrong &= True if counting is None else counting
    if not is_wrong.any():
        return
    wrong, layer = int(indexes[is_wrong].max()), _layer(name, args[0], lookup)
    message = f"{layer.name} is given {wrong}, and takes {lookup.low} to {lookup.size - 1}"
    dealer.note_refusal(origin, Failure("IndexError", message, frames.stack()))
    if not has_values:
        _replaced.append((origin, indexes, indexes.clone()))
    # In place, since autograd has saved this very tensor for the backward pass.
    indexes.masked_fill_(is_wrong, int(lookup.ignore_index == 0))


def _restore_positions() -> None:
    while _replaced:
        _, indexes, held = _replaced.pop()
        indexes.copy_(held)


def _within(indexes: Any, lengths: Any) -> Any:
    """A mask of those that are no padding; None if all count."""
    if lengths is None or indexes.dim() != 2:
        return None
    torch = sys.modules["torch"]
    ends = torch.as_tensor(lengths, device=indexes.device).reshape(-1, 1)
    return torch.arange(indexes.shape[1], device=indexes.device) < ends


def _length_of_run(indexes: Any) -> int:
    """If they count up along an axis, as positions do. Padding may break that in other rows."""
    for axis in (-1, 0) if indexes.dim() else ():
        rows = indexes.movedim(axis, -1).reshape(-1, indexes.shape[axis])
        if rows.shape[1] >= _SHORTEST_SEQUENCE and (rows.diff() == 1).all(1).any():
            return int(rows.shape[1])
    return 0


def _note_slice(table: Any, axis: int = 0, start: Any = None, stop: Any = None, *_: Any) -> None:
    """The first rows of a layer's own tensor, as many as the batch is long, are its positions."""
    origin, size = dealer.latest, table.shape[axis]
    if origin is None or start or not (type(stop) is int and _SHORTEST_SEQUENCE <= stop < size):
        return
    if learning.is_a_length(origin.loader, stop) and (name := _name_of(table)):
        layer = Layer(name, frames.caller(), size)
        learning.note_positions(origin.loader, layer, stop, size - stop)


def _running_layers() -> list[Any]:
    """Innermost first."""
    running = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    calls = (f for f in running if f.f_code.co_name == "_call_impl")
    return [frames.variables(frame)["self"] for frame in calls]


def _name_of(tensor: Any) -> str:
    """Empty unless a running layer holds it."""
    layers, storage = _running_layers(), marks.storage_of(tensor)
    for layer in layers[:2]:
        held = {**vars(layer), **layer._parameters, **layer._buffers}
        for name, value in held.items():
            if is_tensor(value) and marks.storage_of(value) is storage:
                return f"{_path_of(layer, layers[-1])}.{name}".removesuffix(".weight")
    return ""


def _path_of(layer: Any, model: Any) -> str:
    model = model._modules.get("module", model)  # inside a wrapper for ranks
    path = next((name for name, each in model.named_modules() if each is layer), "")
    return ".".join(filter(None, (type(model).__name__, path)))


def _layer(kernel: str, table: Any, lookup: _Lookup) -> Layer:
    called = (f.function for f in frames.stack() if f.file.endswith("nn/functional.py"))
    name = _name_of(table) or next(called, kernel.removesuffix("_forward").lstrip("_"))
    return Layer(
        name, frames.caller(), lookup.size, lookup.low, lookup.is_loss, lookup.ignore_index
    )


def _backward(real: Call, /, tensors: Any, *args: Any, **kwargs: Any) -> Any:
    if _backward_passes or process.is_examining():
        return real(tensors, *args, **kwargs)
    loss = tensors[0] if isinstance(tensors, (list, tuple)) and tensors else tensors
    with reading.quietly():
        is_known = reading.is_readable(loss) and not progress.has_made_up_values
        is_finite = not is_known or bool(loss.detach().isfinite().all())
    _backward_passes.append(True)
    try:
        result = real(tensors, *args, **kwargs)
    finally:
        _backward_passes.pop()
    with reading.quietly():
        _restore_positions()
    dealer.after_backward(is_finite)
    return result


def _keep_weights(optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Before a step: clear its gradients, so that no batch spoils the model for the next."""

    def clear() -> None:
        for parameter in reading.held_by(optimizer) if progress.is_past_finish else ():
            if parameter.grad is not None:
                parameter.grad.detach().zero_()

    def cleared_after() -> Any:
        loss = closure()
        clear()
        return loss

    closure = steps.closure_among(args, kwargs)
    if closure is None:
        clear()
        return None
    if "closure" in kwargs:
        return args, {**kwargs, "closure": cleared_after}
    return (args[0], cleared_after, *args[2:]), kwargs


def _watch(torch: Any) -> None:
    torch.nn.modules.module.register_module_parameter_registration_hook(
        lambda *_: None if process.is_loading() else learning.note_model()
    )
    sys.modules["torch.optim.optimizer"].register_optimizer_step_pre_hook(_keep_weights)


def _new_optimizer(real: Call, /, *args: Any, **kwargs: Any) -> None:
    """A model that was unpickled has registered no parameter."""
    learning.note_model()
    real(*args, **kwargs)


PATCHES = [
    Patch("torch", "a hook that notices a model", _watch),
    wrap("torch", "optim.Optimizer.__init__", _new_optimizer),
    wrap("torch", "autograd.backward", _backward),
]
