"""Count what the job does: batches, forward passes, backward passes and optimizer steps."""

from __future__ import annotations

import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from ...evidence.base import Frame
from ...evidence.job import Gap
from ...evidence.rehearsal import Stepped
from .. import ending, frames, state
from ..hooks import when_imported, wrap

Call = Callable[..., Any]
# For a loop inside a library that we have no setting for, in multiples of the steps asked for.
_RUNAWAY_FACTOR = 25


class Reading(NamedTuple):
    batches: int
    forwards: int
    backwards: int
    steps: int
    collectives: int


events = batches = forwards = backwards = steps = collectives = 0
# Inside a model, a backward pass, an optimizer or a loader, whose loops must run to their end.
depth = 0
has_optimizer = False
has_unapplied_gradients = False
last_model = 0
backward_place: Frame | None = None
models: weakref.WeakSet[Any] = weakref.WeakSet()
after_backward: list[Callable[[], None]] = []
before_step: list[Callable[[Any], None]] = []
after_step: list[Callable[[Any], None]] = []
steps_since_turn = 0
_stepping: list[Any] = []
_in_backward = False


def read() -> Reading:
    return Reading(batches, forwards, backwards, steps, collectives)


def since(earlier: Reading) -> Reading:
    return Reading(*(now - then for now, then in zip(read(), earlier)))


def is_job() -> bool:
    is_main = threading.current_thread() is threading.main_thread()
    return is_main and not state.is_loading_in_this_thread()


def note_batch() -> None:
    global batches, events
    batches, events = batches + 1, events + 1


def forward(real: Call, module: Any, /, *args: Any, **kwargs: Any) -> Any:
    global depth, forwards, events, last_model
    if depth or not is_job():
        return real(module, *args, **kwargs)
    # A transform is a module too, and a loop over it builds the dataset.
    if next(iter(module.parameters()), None) is not None:
        forwards, events, last_model = forwards + 1, events + 1, last_model or id(module)
        if type(module).__hash__ is not None:
            models.add(module)
    depth += 1
    try:
        return real(module, *args, **kwargs)
    finally:
        depth -= 1


def backward(real: Call, /, *args: Any, **kwargs: Any) -> Any:
    global depth, backwards, events, has_unapplied_gradients, backward_place, _in_backward
    state.refuse_in_reimport("trains")
    if _in_backward or not is_job():
        return real(*args, **kwargs)
    depth, _in_backward, backward_place = depth + 1, True, frames.caller()
    try:
        result = real(*args, **kwargs)
    finally:
        depth, _in_backward = depth - 1, False
    backwards, events, has_unapplied_gradients = backwards + 1, events + 1, True
    for listener in after_backward:
        listener()
    if not has_optimizer:
        note_step()
    return result


def note_step() -> None:
    global steps, events, has_unapplied_gradients, steps_since_turn
    steps, events, has_unapplied_gradients = steps + 1, events + 1, False
    steps_since_turn += 1
    state.has_stepped = True
    state.emit(Stepped(steps))
    if state.plan.side_run and steps >= 2:
        ending.stop("step")
    if steps_since_turn > _RUNAWAY_FACTOR * state.plan.steps:
        why = "its training loop is in a library that ddpdoctor cannot shorten"
        state.emit(Gap(f"the script after step {steps}", why))
        ending.stop("step")


def _before_step(optimizer: Any, *details: Any) -> None:
    """One optimizer may step another, or its own base class."""
    if is_job():
        _stepping.append(optimizer)
        for listener in before_step if len(_stepping) == 1 else ():
            listener(optimizer)


def _after_step(optimizer: Any, *details: Any) -> None:
    if is_job() and _stepping and _stepping.pop() is optimizer and not _stepping:
        for listener in after_step:
            listener(optimizer)
        note_step()


def note_optimizer(real: Call, /, *args: Any, **kwargs: Any) -> None:
    global has_optimizer
    has_optimizer = True
    real(*args, **kwargs)


def _patch_torch(torch: Any) -> None:
    optimizers = sys.modules["torch.optim.optimizer"]
    optimizers.register_optimizer_step_pre_hook(_before_step)
    optimizers.register_optimizer_step_post_hook(_after_step)
    wrap(optimizers.Optimizer, "__init__", note_optimizer)
    wrap(torch.autograd, "backward", backward)
    wrap(torch.nn.Module, "_call_impl", forward)


def install() -> None:
    when_imported("torch", _patch_torch)
