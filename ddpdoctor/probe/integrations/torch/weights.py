"""Take digests of the model after optimizer steps, so that the ranks can be compared."""

from __future__ import annotations

import itertools
import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

from ....evidence.rehearsal import UNKNOWN, WeightRole, Weights
from ...core import attribution, frames
from ...core.process import process
from ...introspect import values
from ...training import collectives
from ...training.counters import counters
from . import ddp


@dataclass
class _History:
    number: int
    first_values: dict[int, int]
    updates_before: int
    is_wrapped: bool = False
    steps: int = 0
    gradients: dict[int, int] = field(default_factory=dict)


_histories: WeakKeyDictionary[Any, _History] = WeakKeyDictionary()
_numbers = itertools.count()
# The steps so far of each optimizer that belongs to a DDP model, by its number.
_updates: Counter[int] = Counter()


def _is_sharded(parameter: Any) -> bool:
    is_flat = any(hasattr(parameter, mark) for mark in collectives.SHARDED_MARKS)
    is_split = getattr(parameter, "tensor_model_parallel", False)
    return is_flat or is_split or type(parameter).__name__ in ("DTensor", "ShardedTensor")


def _parameters(optimizer: Any) -> list[Any]:
    return [p for group in optimizer.param_groups for p in group["params"] if not _is_sharded(p)]


def _digest(tensor: Any) -> int:
    return UNKNOWN if values.is_made_up(tensor) else values.digest(tensor)


def _is_due(step: int) -> bool:
    return step & (step - 1) == 0  # 1, 2, 4, 8, ...


def _buffers(model: Any) -> Iterator[tuple[str, Any]]:
    normalising = sys.modules["torch"].nn.modules.batchnorm._NormBase
    for prefix, layer in model.module.named_modules():
        for name, buffer in layer.named_buffers(recurse=False):
            path = f"{prefix}.{name}".lstrip(".")
            is_saved = name not in layer._non_persistent_buffers_set
            if (
                is_saved
                and not isinstance(layer, normalising)
                and path not in model.parameters_to_ignore
            ):
                yield path, buffer


@attribution.our_own_work()
def before_step(optimizer: Any) -> None:
    if process.world_size == 1 or process.plan.makes_up_peers:
        return
    parameters = _parameters(optimizer)
    if optimizer not in _histories:
        first = {id(parameter): _digest(parameter) for parameter in parameters}
        _histories[optimizer] = _History(next(_numbers), first, sum(_updates.values()))
    history = _histories[optimizer]
    history.steps += 1
    if _is_due(history.steps):
        history.gradients = {id(p): _digest(p.grad) for p in parameters}


@attribution.our_own_work()
def after_step(optimizer: Any) -> None:
    history = _histories.get(optimizer)
    if history is not None:
        if _is_due(history.steps):
            _report(optimizer, history)
        _updates[history.number] += history.is_wrapped


def _report(optimizer: Any, history: _History) -> None:
    names = {id(p): name for model in counters.models for name, p in model.named_parameters()}
    wrapped = {
        id(parameter): name
        for model in ddp.trackers
        for name, parameter in model.module.named_parameters()
        if name not in model.parameters_to_ignore
    }
    rows: list[tuple[str, WeightRole, Any]] = [
        (
            wrapped.get(id(p)) or names.get(id(p), f"parameter {n}"),
            "wrapped" if id(p) in wrapped else "loose",
            p,
        )
        for n, p in enumerate(_parameters(optimizer))
    ]
    history.is_wrapped = any(role == "wrapped" for _, role, _ in rows)
    for model in ddp.trackers:
        role: WeightRole = "broadcast-buffer" if model.broadcast_buffers else "buffer"
        rows += [(name, role, buffer) for name, buffer in _buffers(model)]
    process.emit(
        Weights(
            history.number,
            history.steps,
            [name for name, _, _ in rows],
            [role for _, role, _ in rows],
            [_digest(tensor) for _, _, tensor in rows],
            [history.gradients.get(id(tensor), 0) for _, _, tensor in rows],
            [history.first_values.get(id(tensor), 0) for _, _, tensor in rows],
            frames.caller(),
            bypassed=any(not tracker.forwards for tracker in ddp.trackers.values()),
            spans_updates=sum(_updates.values()) > history.updates_before,
            is_of_a_model=any(role != "loose" or id(t) in names for _, role, t in rows),
        )
    )
