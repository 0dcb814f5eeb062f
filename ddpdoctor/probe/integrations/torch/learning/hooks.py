"""Tell the watchers of this package what the job does. One that fails does not fail the job."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Iterator
from typing import Any

from .....evidence.job import FinishReason
from ....core import attribution, events, rewriting
from ....core.patching import Call, Patch, wrap, wrapping
from ....core.process import process
from ....introspect import values
from ....training import midway
from ....training.counters import counters
from ....training.fed import fed
from . import contents, models, reading
from .gradients import gradients
from .left_out import left_out
from .losses import losses
from .modes import modes
from .schedules import schedules
from .standstill import standstill
from .states import states

_MOST_LEAVES = 16
_MASKS = ("bernoulli", "native_dropout")
# The layers that are running in the main thread, outermost first; and the calls that it is in.
_running: list[Any] = []
_inside: set[str] = set()


def _is_watching() -> bool:
    is_wanted = process.plan.command == "rehearse" and process.plan.side_run in ("", "resume")
    return is_wanted and "watching" not in _inside and counters.is_job()


@contextlib.contextmanager
def _within(name: str) -> Iterator[None]:
    _inside.add(name)
    try:
        yield
    finally:
        _inside.discard(name)


@contextlib.contextmanager
def _watching() -> Iterator[None]:
    failing = attribution.as_gap_if_failing("how the model learns")
    with failing, _within("watching"), reading.quietly():
        yield


def _call(real: Call, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
    if rewriting.is_being_compiled() or not _is_watching() or "backward" in _inside:
        return real(layer, *args, **kwargs)
    torch = sys.modules["torch"]
    if torch.jit.is_tracing():  # for a picture or an export; even sizes are tensors then
        return real(layer, *args, **kwargs)
    has_gradients = torch.is_grad_enabled()
    if has_gradients:
        models.note_run(layer)
        modes.note_layer(layer)
    if not counters.depth and next(iter(layer.parameters()), None) is not None:
        with _watching():
            modes.note_call(layer, has_gradients)
            if has_gradients:
                fed.note_call(_data_among(args, kwargs), layer.training)
    _running.append(layer)
    try:
        return real(layer, *args, **kwargs)
    finally:
        _running.pop()


def _data_among(args: Any, kwargs: Any) -> list[Any]:
    leaves = (leaf for _, leaf in values.leaves((args, kwargs), limit=_MOST_LEAVES))
    return [leaf for leaf in leaves if reading.is_readable(leaf) and leaf.grad_fn is None]


def note_draw(kernel: str) -> None:
    """A kernel has drawn random numbers."""
    if not _is_watching():
        return
    if not _running:
        fed.note_draw()
    elif kernel.startswith(_MASKS):
        modes.note_mask(_running[-1])


def _backward(real: Call, /, tensors: Any, *args: Any, **kwargs: Any) -> Any:
    if not _is_watching() or "backward" in _inside:
        return real(tensors, *args, **kwargs)
    with _watching():
        was_last_discarded = gradients.before_backward()
        losses.before_backward(tensors, was_last_discarded)
        standstill.before_backward(was_last_discarded)
        modes.before_backward()
    with _within("backward"):
        result = real(tensors, *args, **kwargs)
    with _watching():
        left_out.after_backward(gradients.after_backward())
    return result


def _is_torchs(optimizer: Any) -> bool:
    return _is_watching() and isinstance(optimizer, sys.modules["torch"].optim.Optimizer)


def _new_optimizer(real: Call, optimizer: Any, /, *args: Any, **kwargs: Any) -> None:
    real(optimizer, *args, **kwargs)
    if _is_watching():
        with _watching():
            models.optimizers.update({id(optimizer): optimizer})
            for watcher in (gradients, left_out, modes, states):
                watcher.note_optimizer(optimizer)


def _before_step(optimizer: Any) -> None:
    if _is_torchs(optimizer):
        with _watching():
            models.optimizers.update({id(optimizer): optimizer})
            for watcher in (gradients, left_out, standstill, states):
                watcher.before_step(optimizer)


def _after_step(optimizer: Any) -> None:
    if _is_torchs(optimizer):
        with _watching():
            for watcher in (gradients, losses, modes, standstill):
                watcher.after_step(optimizer)
            left_out.after_step()
            counters.note_rates(reading.rates_of(optimizer))


def _train(real: Call, model: Any, /, mode: Any = True) -> Any:
    if rewriting.is_being_compiled() or not _is_watching() or "train" in _inside:
        return real(model, mode)
    with _watching():
        modes.before_switch(model, bool(mode))
    with _within("train"):
        return real(model, mode)


def _load_state(real: Call, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    states.note_load()
    models.note_given_weights(model)
    return real(model, *args, **kwargs)


def _copied(real: Call, layer: Any, /, *args: Any) -> None:
    real(layer, *args)
    models.note_given_weights(layer)


def _scale(real: Call, scaler: Any, /, outputs: Any) -> Any:
    if _is_watching():
        with _watching():
            losses.note_scaling(scaler, outputs)
    return real(scaler, outputs)


def _save(real: Call, /, obj: Any, f: Any, *args: Any, **kwargs: Any) -> Any:
    if _is_watching():
        with _watching():
            contents.note_save(obj, f)
    return real(obj, f, *args, **kwargs)


def _in_scheduler(is_new: bool, real: Call, scheduler: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not _is_watching() or "scheduler" in _inside:
        return real(scheduler, *args, **kwargs)
    with _within("scheduler"):
        result = real(scheduler, *args, **kwargs)
    with _watching():
        if is_new:
            schedules.note_new(scheduler)
        else:
            schedules.after_step(scheduler, any(v is not None for v in (*args, *kwargs.values())))
    return result


def _watch_schedulers(module: Any) -> None:
    """Several of torch's have a constructor or a `step` that does not call their base's."""
    for kind in [kind for kind in vars(module).values() if isinstance(kind, type)]:
        is_scheduler = kind.__module__ == module.__name__ and hasattr(kind, "step")
        for name in {"__init__", "step"} & vars(kind).keys() if is_scheduler else ():
            wrapper = functools.partial(_in_scheduler, name == "__init__")
            setattr(kind, name, wrapping(vars(kind)[name], wrapper))


def _on_save() -> None:
    with _watching():
        states.note_save()
        schedules.note_save()


def _on_finishing(reason: FinishReason) -> None:
    if _is_watching():
        with _watching():
            standstill.on_finishing(reason)


def _listen(torch: Any) -> None:
    events.before_step.add(_before_step)
    events.after_step.add(_after_step)
    events.finishing.add(_on_finishing)
    midway.SAVED.add(_on_save)


_NEEDED_FOR = "how the model learns"
PATCHES = [
    Patch("torch", "the watchers of learning", _listen, _NEEDED_FOR),
    wrap("torch", "nn.Module._call_impl", _call, _NEEDED_FOR),
    wrap("torch", "autograd.backward", _backward, _NEEDED_FOR),
    wrap("torch", "optim.Optimizer.__init__", _new_optimizer, _NEEDED_FOR),
    wrap("torch", "nn.Module.train", _train),
    wrap("torch", "nn.Module.load_state_dict", _load_state),
    wrap("torch", "nn.Module.__setstate__", _copied),
    wrap("torch", "amp.GradScaler.scale", _scale),
    wrap("torch", "cuda.amp.GradScaler.scale", _scale),
    wrap("torch", "save", _save, also_in="torch.serialization"),
    Patch("torch.optim.lr_scheduler", "learning-rate schedulers", _watch_schedulers),
]
