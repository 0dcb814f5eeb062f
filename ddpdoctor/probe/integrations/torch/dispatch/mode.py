"""The dispatch mode, which gets each kernel call after autograd and autocast have had their say."""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ....core import attribution, events, patching
from ....core.patching import Call, wrap
from ....core.process import process
from ....introspect import values
from ....memory.forecast import forecast
from ....training import too_large
from .. import lineage
from ..shape_only import collectives, files, made_up, skipping, storages
from . import accounting, doing, low_precision, parts, results, sizing
from .operators import Args, Kwargs, Operator, is_dense, operator_of, tensors_in

_FAKE = torch._C._TorchDispatchModeKey.FAKE
_PLAIN = torch._C._disabled_torch_dispatch_impl
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)


class _Mode(TorchDispatchMode):  # type: ignore[misc]
    supports_higher_order_operators = True

    def __init__(self, kernel: Call) -> None:
        super().__init__()
        self.kernel = kernel

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """That would import the compiler, which takes seconds."""
        return False

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        kwargs = kwargs or {}
        is_tracing = torch._C._get_dispatch_mode(_FAKE) is not None
        if types and not is_tracing and any(c.__torch_dispatch__ is not _PLAIN for c in types):
            return NotImplemented  # DTensor, say, which comes back with plain tensors
        with torch._C.DisableTorchFunction():
            if is_tracing or not hasattr(func, "_op"):
                return func(*args, **kwargs)
            if process.is_loading_in_this_thread():
                return operator_of(func).call(*args, **kwargs)
            try:
                return lineage.run(self.kernel, func, args, kwargs)
            except Exception as error:
                attribution.claim_unless_from(error, _RAISING_FOR_THE_JOB)
                raise


def _run(func: Any, args: Args, kwargs: Kwargs) -> Any:
    operator = operator_of(func)
    if operator.is_composite:
        return _with_mode(func._op_dk, _COMPOSITE, *args, **kwargs)
    if operator.namespace == "fsdp":  # written in Python, with plain operators
        return _with_mode(func.redispatch, _CPU, *args, **kwargs)
    if not operator.computes:
        if operator.only_checks and any(map(values.is_made_up, tensors_in(args))):
            return None  # such as the check that a factorisation has succeeded
        result = operator.call(*args, **kwargs)
        if args and isinstance(args[0], torch.nn.Parameter) and is_dense(args[0]):
            storages.note_weight(args[0])
        return result
    inputs = tensors_in((*args, *kwargs.values()) if kwargs else args)
    if not all(map(is_dense, inputs)) or str(kwargs.get("device", "cpu")) != "cpu":
        return operator.call(*args, **kwargs)
    run = low_precision.run
    if process.plan.shape_only is None and sizing.looks_before(operator, args, kwargs, inputs):
        run = sizing.timed
    if process.plan.shape_only:  # it may just have become so
        run = collectives.run if operator.is_collective else skipping.run
    result = run(operator, args, kwargs, inputs)
    if forecast.is_on:
        accounting.note_results(operator, args, kwargs, inputs, result)
    results.note(operator, args, kwargs, inputs, result)
    return result


_MODE = _Mode(_run)


def _stack() -> list[Any]:
    return [torch._C._get_dispatch_stack_at(n) for n in range(torch._C._len_torch_dispatch_stack())]


def _with_mode(real: Call, /, *args: Any, **kwargs: Any) -> Any:
    if process.is_worker or _MODE in _stack():
        return real(*args, **kwargs)
    torch._C._push_on_torch_dispatch_stack(_MODE)
    try:
        return real(*args, **kwargs)
    finally:
        turn_off()


_RAISING_FOR_THE_JOB = (Operator.call, _with_mode, skipping.refuse_wrong_indexes)


def turn_off() -> None:
    if _stack()[-1:] == [_MODE]:
        torch._C._pop_torch_dispatch_stack(None)


def _forward(real: Call, module: Any, /, *args: Any, **kwargs: Any) -> Any:
    if doing.now.runs_model:
        return parts.call_layer(real, module, args, kwargs)
    # A transform or a loss is a module too, but has no parameters.
    if process.is_loading_in_this_thread() or next(iter(module.parameters()), None) is None:
        return real(module, *args, **kwargs)
    sizing.begin_pass()
    parts.note_model_call(module, args, kwargs)
    with doing.meanwhile(runs_model=True):
        return real(module, *args, **kwargs)


def _backward(real: Call, /, outputs: Any, *args: Any, **kwargs: Any) -> Any:
    with doing.meanwhile(runs_model=True, on_device=accounting.is_any_on_device(outputs) or None):
        result = real(outputs, *args, **kwargs)
    sizing.begin_pass()
    return result


@attribution.our_own_work()
def _note_parameter(module: Any, name: str, parameter: Any) -> None:
    if parameter is None or torch.nn.parameter.is_lazy(parameter) or process.is_loading():
        return
    with values.unobserved():
        parts.note_layer_with_weights(module)
        if process.plan.shape_only is None:
            sizing.note_parameter(module, name, parameter)
        if process.plan.shape_only and type(parameter).__torch_dispatch__ is _PLAIN:
            storages.note_weight(parameter)


def _accept_any_values() -> None:
    torch.distributions.Distribution.set_default_validate_args(False)


def _start_forecast() -> None:
    if not forecast.is_on and process.plan.command == "rehearse":
        forecast.turn_on()
        accounting.start()
        parts.start()


def start_beside_real_device() -> None:
    """For a scan, which only follows its batch. Each kernel runs as it is."""
    if not process.is_worker:
        _MODE.kernel = lambda func, args, kwargs: operator_of(func).call(*args, **kwargs)
        torch._C._push_on_torch_dispatch_stack(_MODE)
        events.became_worker.add(turn_off)


def start() -> None:
    """Modes are per thread. The backward pass takes them along by itself."""
    if process.is_worker:
        return
    torch._C._push_on_torch_dispatch_stack(_MODE)
    events.became_worker.add(turn_off)
    sys.modules["torch.nn.modules.module"].register_module_parameter_registration_hook(
        _note_parameter
    )
    patches = [
        wrap("threading", "Thread._bootstrap_inner", _with_mode),
        wrap("torch", "nn.Module._call_impl", _forward),
        wrap("torch", "autograd._engine_run_backward", _backward),
    ]
    patching.install(
        *patches,
        *files.PATCHES,
        *storages.PATCHES,
        *made_up.PATCHES,
        *sizing.PATCHES,
        library="torch",
    )
    events.stand_in_started.add(_start_forecast)
    too_large.TURNED.add(_accept_any_values)
    if process.plan.shape_only:
        _accept_any_values()
