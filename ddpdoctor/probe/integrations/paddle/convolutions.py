"""Shape-only for Paddle: convolutions that are too slow here are computed for one channel."""

from __future__ import annotations

import functools
import inspect
import sys
import time
from typing import Any

from ...core.patching import Call, replace, wrapping
from ...core.process import process
from ...training import made_up_values, too_large

# Spent in convolutions since the last backward pass.
_seconds: list[float] = []


def forget_time() -> None:
    _seconds.clear()


def _timed(real: Call, /, *args: Any, **kwargs: Any) -> Any:
    started = time.thread_time()
    result = real(*args, **kwargs)
    if process.plan.shape_only is None and sys.modules["paddle"].is_grad_enabled():
        _seconds[:] = [sum(_seconds) + time.thread_time() - started]
        if _seconds[0] > too_large.SLOW_SECONDS:
            too_large.give_up(f"one batch takes it more than {too_large.SLOW_SECONDS:g} s")
    return result


def _thinned(real: Call, given: dict[str, Any], is_transposed: bool) -> Any:
    """Paddle itself works out the size of the result, and each operand gets a gradient."""
    x, weight, bias, groups = (given[name] for name in ("x", "weight", "bias", "groups"))
    axis = x.ndim - 1 if given["data_format"].endswith("C") else 1
    first, second = weight.shape[0], weight.shape[1] * groups
    inputs, outputs = (first, second) if is_transposed else (second, first)
    is_bias_wrong = bias is not None and bias.size != outputs
    if x.ndim != weight.ndim or x.shape[axis] != inputs or is_bias_wrong:
        return real(**given)  # it raises the job's own error
    made_up_values.note_skipping()
    thin = {"x": x.slice([axis], [0], [1]), "weight": weight[:1, :1], "bias": None, "groups": 1}
    if "op_type" in given:
        thin["op_type"] = given["op_type"].removeprefix("depthwise_")
    one = real(**{**given, **thin})
    one = one if bias is None else one + bias[:1].astype(one.dtype)
    return one.tile([outputs if n == axis else 1 for n in range(x.ndim)])


def _skipping(is_transposed: bool, original: Call) -> Call:
    signature = inspect.signature(original)

    def call(real: Call, /, *args: Any, **kwargs: Any) -> Any:
        # Aliases of its parameters, and static graphs, are left to Paddle.
        is_plain = kwargs.keys() <= signature.parameters.keys()
        if process.is_loading() or not is_plain or not sys.modules["paddle"].in_dynamic_mode():
            return real(*args, **kwargs)
        if not process.plan.shape_only:
            return _timed(real, *args, **kwargs)
        given = signature.bind(*args, **kwargs)
        given.apply_defaults()
        return _thinned(real, given.arguments, is_transposed)

    return wrapping(original, call)


PATCHES = [
    replace("paddle", f"nn.functional.{name}", functools.partial(_skipping, "transpose" in name))
    for name in ("conv._conv_nd", "conv1d", *(f"conv{n}d_transpose" for n in "123"))
]
