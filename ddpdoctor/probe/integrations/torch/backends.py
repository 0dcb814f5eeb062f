"""The backend that the job asked for, where gloo or the fake group takes its place."""

from __future__ import annotations

import re
import sys
from typing import Any

from ...core.patching import Call, replace, wrap
from ...core.process import process
from ...devices.context import context
from .stand_in import marks

_C10D, _DIST = "torch.distributed.distributed_c10d", "torch.distributed"
_FOR_DEVICES = re.compile(r"[nhx]ccl", re.I)
# By the name of each group. None where the job left the choice to torch.
_asked: dict[str, str | None] = {}
_REPLACEMENTS = ("gloo", "fake")
_for_the_cpu: list[Any] = []


def _name(group: Any) -> str:
    return str(getattr(group or sys.modules[_DIST].group.WORLD, "group_name", ""))


def is_for_devices(backend: object) -> bool:
    return bool(_FOR_DEVICES.search(str(backend)))


def serves_devices(group: Any) -> bool:
    backend = _asked.get(_name(group), "")
    return bool(context.kind) if backend is None else is_for_devices(backend)


def serves_cpu(group: Any) -> bool:
    """Before torch 2.6, a group whose backend is left open gets gloo as well."""
    backend = _asked.get(_name(group), "")
    if backend is None:
        return not context.kind or sys.modules["torch"].__version__ < (2, 6)
    return not is_for_devices(backend) or "cpu:" in backend


def _answering_as_asked(real: Call) -> Call:
    """Not through `wrap`, as it looks at the frame of its caller."""

    def get_backend(group: Any = None) -> Any:
        truth = real(group)
        if marks.is_torch_file(sys._getframe(1).f_code.co_filename) or truth not in _REPLACEMENTS:
            return truth
        by_default = {"cuda": "nccl", "npu": "hccl"}.get(context.kind, truth)
        return _asked.get(_name(group), truth) or by_default

    return get_backend


def _noting(position: int) -> Call:
    def call(real: Call, *args: Any, **kwargs: Any) -> Any:
        if not position:
            _asked.clear()  # a new default group starts the names anew
        given = args[position] if len(args) > position else kwargs.get("backend")
        backend = (_asked.get(_name(None)) if position else None) if given is None else str(given)
        if kwargs.get("device_id") is not None:
            context.bind()
        if context.simulated:
            args, kwargs = _with_gloo(backend, position, args, kwargs)
        group = real(*args, **kwargs)
        if group is None or isinstance(group, sys.modules[_DIST].ProcessGroup):
            _asked[_name(group)] = backend and backend.lower()
        if context.simulated and not position and serves_devices(None) and serves_cpu(None):
            _for_the_cpu[:] = [sys.modules[_DIST].new_group(backend="gloo")]
        return group

    return call


def _with_gloo(
    backend: str | None, position: int, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if kwargs.pop("device_id", None) is not None:
        context.use()
    if backend is not None and not is_for_devices(backend):
        return args, kwargs
    context.announce()
    kwargs.pop("pg_options", None)
    if len(args) > position:
        return (*args[:position], "gloo", *args[position + 1 :]), kwargs
    return args, {**kwargs, "backend": "gloo"}


def for_objects(group: Any) -> Any:
    """A group with two backends carries a thread's objects beside the main thread's tensors.

    One gloo group in the place of both would mix the two up.
    """
    is_default = group is None or group is sys.modules[_DIST].group.WORLD
    is_beside = is_default and process.is_in_background() and serves_devices(None)
    return _for_the_cpu[0] if is_beside and _for_the_cpu and serves_cpu(None) else group


PATCHES = [
    wrap(_C10D, "init_process_group", _noting(0), "the job's ranks"),
    wrap(_C10D, "new_group", _noting(2)),
    replace(_C10D, "get_backend", _answering_as_asked),
]
