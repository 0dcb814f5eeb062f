"""Forward passes, backward passes and optimizer steps."""

from __future__ import annotations

import sys
from typing import Any

from ....evidence.base import Frame
from ...core.patching import Patch, wrap
from ...core.process import process
from ...training import first_step
from ...training.counters import counters

_OPTIMIZERS = "torch.optim.optimizer"


def gradients_in_forward_pass(stack: list[Frame]) -> bool | None:
    is_inside = any(frame.function == "_call_impl" for frame in stack) and "torch" in sys.modules
    return bool(sys.modules["torch"].is_grad_enabled()) if is_inside else None


def closure_among(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Among the arguments of an optimizer's step, the first of which is the optimizer."""
    closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
    return closure if callable(closure) else None


def _before_step(optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """A scan has to see the forward pass, which a closure makes inside the step."""
    if process.plan.command != "scan-dataset" or closure_among(args, kwargs) is None:
        first_step.on_step()


def _stop_at_step(torch: Any) -> None:
    sys.modules[_OPTIMIZERS].register_optimizer_step_pre_hook(_before_step)
    sys.modules[_OPTIMIZERS].register_optimizer_step_post_hook(lambda *_: first_step.on_step())


def _stop_at_model(torch: Any) -> None:
    if process.plan.stop_at_built:
        register = torch.nn.modules.module.register_module_parameter_registration_hook
        register(lambda *_: first_step.on_parameter())


def _count_steps(torch: Any) -> None:
    sys.modules[_OPTIMIZERS].register_optimizer_step_pre_hook(counters.before_step)
    sys.modules[_OPTIMIZERS].register_optimizer_step_post_hook(counters.after_step)


STOPPING_PATCHES = [
    wrap("torch", "autograd.backward", first_step.backward),
    wrap("torch", "optim.Optimizer.__init__", counters.new_optimizer),
    Patch("torch", "a hook before each optimizer step", _stop_at_step),
    Patch("torch", "a hook on each new parameter", _stop_at_model),
]
COUNTING_PATCHES = [
    Patch("torch", "hooks around each optimizer step", _count_steps, "optimizer steps"),
    wrap("torch", "optim.Optimizer.__init__", counters.new_optimizer, "optimizer steps"),
    wrap("torch", "autograd.backward", counters.backward, "backward passes"),
    wrap("torch", "nn.Module._call_impl", counters.forward, "forward passes"),
]
