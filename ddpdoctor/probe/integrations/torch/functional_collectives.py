"""Record the collectives of DTensor, which reach a group without torch.distributed's functions."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
from typing import Any

from ...core import patching, rewriting
from ...core.patching import Call, replace
from ...introspect import values
from ...training import collectives
from . import c10d
from .tensors import is_tensor

_MODULE = "torch.distributed._functional_collectives"
# Each under the name of the plain collective that the other ranks may answer it with.
_KINDS = {
    "all_reduce": "all_reduce all_reduce_coalesced",
    "broadcast": "broadcast",
    "all_gather_into_tensor": "all_gather_tensor all_gather_tensor_autograd all_gather_single "
    "all_gather_single_autograd all_gather_into_tensor_coalesced all_gather_single_coalesced",
    "reduce_scatter_tensor": "reduce_scatter_tensor reduce_scatter_tensor_autograd "
    "reduce_scatter_single reduce_scatter_single_autograd reduce_scatter_tensor_coalesced "
    "reduce_scatter_single_coalesced",
    "all_to_all_single": "all_to_all_single all_to_all_single_autograd",
}


def _group(arguments: dict[str, Any]) -> Any:
    """It may be given as a mesh, an axis of one, a list of ranks or a name."""
    name = sys.modules[_MODULE]._resolve_group_name(arguments["group"], arguments.get("tag", ""))
    return sys.modules["torch"].distributed.distributed_c10d._resolve_process_group(name)


def _describe(kind: str, arguments: dict[str, Any]) -> None:
    given = next(iter(arguments.values()))
    tensors = [t for t in (given if isinstance(given, list) else [given]) if is_tensor(t)]
    group = _group(arguments)
    # The plain all_gather is compared by what it receives.
    times = group.size() if kind == "all_gather_into_tensor" else 1
    with values.unobserved():
        sizes = [(t.numel() * times, t.dtype) for t in tensors if kind != "all_to_all_single"]
        detail = values.look(tensors[0]).removeprefix("Tensor ")
    operation = str(arguments.get("reduceOp", "")).upper()
    c10d.record(kind, group, f"{sizes} {operation} {arguments.get('src')}", detail, tensors[0])


def _recording(kind: str, original: Call) -> Call:
    signature = inspect.signature(original)

    def call(real: Call, /, *args: Any, **kwargs: Any) -> Any:
        if rewriting.is_being_compiled() or collectives.is_muted():
            return real(*args, **kwargs)
        # torch words a wrong call itself.
        with contextlib.suppress(TypeError, ValueError, IndexError, RuntimeError, AttributeError):
            _describe(kind, signature.bind(*args, **kwargs).arguments)
        with collectives.muted():
            return real(*args, **kwargs)

    return patching.wrapping(original, call)


PATCHES = [
    replace(_MODULE, name, functools.partial(_recording, kind))
    for kind, names in _KINDS.items()
    for name in names.split()
]
