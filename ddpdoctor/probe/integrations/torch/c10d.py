"""Describe the collectives of torch.distributed, for `training.collectives`."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
from typing import Any

from ....evidence.base import Frame
from ....evidence.rehearsal import TRANSFERS, Automatic, Collective, Joined, ReceivesFromAnyone
from ...core import attribution, frames, patching, rewriting
from ...core.patching import Call, replace, wrap
from ...core.process import process
from ...devices import visible
from ...devices.context import context
from ...introspect import values
from ...training import collectives
from . import backends
from .stand_in import marks
from .tensors import is_tensor

# For each function, the argument whose size and type all ranks must agree on.
_COMPARED = {
    **dict.fromkeys(("all_reduce", "broadcast", "reduce", "gather", "scatter"), "tensor"),
    **dict.fromkeys(TRANSFERS, "tensor"),
    **dict.fromkeys(("all_gather_into_tensor", "all_gather_single"), "output_tensor"),
    **dict.fromkeys(("reduce_scatter_tensor", "reduce_scatter_single"), "input"),
    **dict.fromkeys(("gather_into_tensor", "gather_single"), "tensor"),
    "all_reduce_coalesced": "tensors",
    "all_gather_coalesced": "input_tensor_list",
    "all_gather": "tensor_list",
    "reduce_scatter": "input_list",
    **dict.fromkeys(("barrier", "monitored_barrier", "all_to_all", "all_to_all_single"), ""),
    **dict.fromkeys(("all_gather_object", "gather_object"), ""),
    **dict.fromkeys(("broadcast_object_list", "scatter_object_list"), ""),
}
_SAME_AS = {
    "gather_single": "gather_into_tensor",
    "all_gather_single": "all_gather_into_tensor",
    "reduce_scatter_single": "reduce_scatter_tensor",
}


# The Join contexts that this rank is in. A rank that has joined shadows the others' collectives
# in native code, so nothing can be matched meanwhile.
_joins: list[Any] = []


def _is_muted() -> bool:
    return bool(_joins) or collectives.is_muted()


def _device(group: Any, tensor: Any) -> str:
    """The device that a call runs on, with the number that it has on its node."""
    if not context.kind or not backends.serves_devices(group):
        return ""
    if tensor is not None:
        device = marks.device_of(tensor)
        index = None if device is None else device.index
    elif backends.serves_cpu(group):  # objects then go by the CPU
        return ""
    elif context.simulated:
        index = context.current_index()
    else:
        index = getattr(sys.modules["torch"], context.kind).current_device()
    names = visible.listed(context.kind)
    if index is None or (names and index >= len(names)):
        return ""
    return f"{context.kind}:{names[index].strip() if names else index}"


@attribution.our_own_work()
def record(
    kind: str,
    group: Any,
    signature: str = "",
    detail: str = "",
    tensor: Any = None,
    place: Frame | None = None,
    pair: tuple[int, int] | None = None,
    tag: int = 0,
    automatic: Automatic = "",
) -> None:
    dist = sys.modules["torch"].distributed
    if _is_muted() or process.is_loading_in_this_thread() or not dist.is_initialized():
        return
    group = dist.group.WORLD if group is None else group
    if not isinstance(group, dist.ProcessGroup):
        return  # this rank is not in it
    members = dist.get_process_group_ranks(group)
    name = f"{getattr(group, 'group_name', '')} {pair or members}"
    name += f" {tag}" * bool(tag and not backends.serves_devices(group))  # NCCL ignores tags
    # A thread's objects go by the CPU's backend, in an order of their own.
    name += " cpu" * (tensor is None and process.is_in_background() and backends.serves_cpu(group))
    action = "transfer" if pair else _SAME_AS.get(kind, kind)
    call = Collective(
        name, list(pair or members), kind, f"{action} {signature}", detail, place or frames.caller()
    )
    call.automatic = automatic
    call.elements = 0 if tensor is None else tensor.numel()
    call.device, call.has_chosen = _device(group, tensor), context.has_chosen()
    collectives.emit(call)


def _named_rank(arguments: dict[str, Any]) -> int | None:
    """The source or destination, which may be given by its number within the group."""
    named: int | None = arguments.get("src", arguments.get("dst"))
    in_group = arguments.get("group_src", arguments.get("group_dst"))
    dist, group = sys.modules["torch"].distributed, arguments.get("group")
    if named is not None or in_group is None:
        return named
    members = dist.get_process_group_ranks(group) if isinstance(group, dist.ProcessGroup) else []
    return int(members[in_group] if in_group < len(members) else in_group)


def _describe(kind: str, arguments: dict[str, Any]) -> None:
    compared: Any = arguments.get(_COMPARED[kind])
    tensors = [t for t in (compared if isinstance(compared, list) else [compared]) if is_tensor(t)]
    own = arguments.get("tensor", tensors[0] if tensors else None)
    root = _named_rank(arguments)
    pair = None
    if kind in TRANSFERS:
        if root is None:
            process.emit(ReceivesFromAnyone())
            return
        pair, root = (process.rank, root) if "send" in kind else (root, process.rank), None
    operation = str(arguments.get("op", "")).rpartition(".")[2]
    operation = operation if operation.isalpha() else ""
    with values.unobserved():
        signature = f"{[(t.numel(), t.dtype) for t in tensors]} {operation} {root}"
        words = [values.look(own).removeprefix("Tensor ")] if is_tensor(own) else []
    words += [operation] * (operation not in ("", "SUM")) + [f"root {root}"] * (root is not None)
    words += [f"from rank {pair[0]} to {pair[1]}"] if pair else []
    if arguments.get("device_ids"):
        context.bind()
    tensor = own if is_tensor(own) else None
    group, tag = arguments.get("group"), arguments.get("tag", 0)
    words += [f"tag {tag}"] if tag else []
    record(kind, group, signature, ", ".join(words), tensor, pair=pair, tag=tag)


def _recording(kind: str, original: Call) -> Call:
    signature = inspect.signature(original)

    def call(real: Call, /, *args: Any, **kwargs: Any) -> Any:
        if rewriting.is_being_compiled():
            return real(*args, **kwargs)
        if not _is_muted():
            with contextlib.suppress(TypeError):  # torch words a wrong call itself
                bound = signature.bind(*args, **kwargs)
                bound.apply_defaults()
                _describe(kind, bound.arguments)
        with collectives.muted():
            return real(*args, **kwargs)

    return patching.wrapping(original, call)


def _enter_join(real: Call, join: Any) -> Any:
    process.emit(Joined())
    try:
        return real(join)
    finally:
        _joins.append(join)


def _exit_join(real: Call, /, *args: Any) -> Any:
    try:
        return real(*args)
    finally:
        _joins.pop()


# The others come and go between versions.
_IN_EVERY_VERSION = ("all_reduce", "all_gather", "barrier", "broadcast")
PATCHES = [
    *(
        replace(
            "torch.distributed.distributed_c10d",
            kind,
            functools.partial(_recording, kind),
            "the ranks' collectives" if kind in _IN_EVERY_VERSION else "",
        )
        for kind in _COMPARED
    ),
    wrap("torch.distributed.algorithms.join", "Join.__enter__", _enter_join),
    wrap("torch.distributed.algorithms.join", "Join.__exit__", _exit_join),
]
