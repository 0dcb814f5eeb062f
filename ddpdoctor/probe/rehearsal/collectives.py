"""Record each collective as a rank enters it. The runner matches the ranks' records."""

from __future__ import annotations

import contextlib
import inspect
import os
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from ...evidence.base import Frame
from ...evidence.rehearsal import Collective, Joined, ReceivesFromAnyone
from .. import blame, ending, frames, state, values
from ..devices import context, marks
from ..hooks import when_imported, wrap
from . import clock, loops

Call = Callable[..., Any]
# For each function, the argument whose size and type all ranks must agree on.
_COMPARED = {
    **dict.fromkeys(("all_reduce", "broadcast", "reduce", "gather", "scatter"), "tensor"),
    **dict.fromkeys(("send", "recv", "isend", "irecv"), "tensor"),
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
_ONE_TO_ONE = ("send", "recv", "isend", "irecv")
_SAME_AS = {
    "gather_single": "gather_into_tensor",
    "all_gather_single": "all_gather_into_tensor",
    "reduce_scatter_single": "reduce_scatter_tensor",
}
_joins = 0
# By thread: one may save a checkpoint, with collectives of its own, while another trains.
_inside = threading.local()


def _is_muted() -> bool:
    return bool(_joins or getattr(_inside, "depth", 0))


@contextlib.contextmanager
def muted() -> Iterator[None]:
    """One call of the user's is one record, whatever it is made of."""
    _inside.depth = getattr(_inside, "depth", 0) + 1
    try:
        yield
    finally:
        _inside.depth -= 1


def _is_on_device(group: Any) -> bool:
    if context.simulated:
        return getattr(group, "group_name", None) in context.device_groups
    return "ccl" in str(sys.modules["torch"].distributed.get_backend(group))


def _device(group: Any, tensor: Any) -> str:
    """As the node numbers it."""
    if not context.kind or not _is_on_device(group):
        return ""
    if tensor is not None:
        device = marks.device_of(tensor)
        index = None if device is None else device.index
    elif context.simulated:
        index = context.current_index()
    else:
        index = getattr(sys.modules["torch"], context.kind).current_device()
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    is_mapped = index is not None and visible[0] and index < len(visible)
    return "" if index is None else f"{context.kind}:{visible[index] if is_mapped else index}"


@blame.our_own_work()
def record(
    kind: str,
    group: Any,
    signature: str = "",
    detail: str = "",
    tensor: Any = None,
    place: Frame | None = None,
    pair: tuple[int, int] | None = None,
    tag: int = 0,
) -> None:
    dist = sys.modules["torch"].distributed
    if _is_muted() or state.is_loading_in_this_thread() or not dist.is_initialized():
        return
    group = dist.group.WORLD if group is None else group
    if not isinstance(group, dist.ProcessGroup):
        return  # this rank is not in it
    members = dist.get_process_group_ranks(group)
    name = f"{getattr(group, 'group_name', '')} {pair or members}"
    name += f" {tag}" * bool(tag and not _is_on_device(group))  # NCCL ignores tags
    action = "transfer" if pair else _SAME_AS.get(kind, kind)
    call = Collective(
        name, list(pair or members), kind, f"{action} {signature}", detail, place or frames.caller()
    )
    call.elements = 0 if tensor is None else tensor.numel()
    call.device, call.has_chosen = _device(group, tensor), context.has_chosen()
    emit(call)


def emit(call: Collective) -> None:
    error = sys.exc_info()[1]
    call.handling = frames.describe(error).headline if isinstance(error, Exception) else ""
    call.may_follow_the_end = state.is_in_background() or ending.has_finished()
    if not state.is_in_background():
        call.loops = [loop.site.id for loop in loops.active]
        call.cut_loops, loops.recently_cut[:] = list(loops.recently_cut), []
        clock.collectives += len(call.members) == state.world_size and call.kind not in _ONE_TO_ONE
    state.emit(call)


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
    tensors = [
        t for t in (compared if isinstance(compared, list) else [compared]) if values.is_tensor(t)
    ]
    own = arguments.get("tensor", tensors[0] if tensors else None)
    root = _named_rank(arguments)
    pair = None
    if kind in _ONE_TO_ONE:
        if root is None:
            state.emit(ReceivesFromAnyone())
            return
        pair, root = (state.rank, root) if "send" in kind else (root, state.rank), None
    operation = str(arguments.get("op", "")).rpartition(".")[2]
    operation = operation if operation.isalpha() else ""
    with values.plain_torch():
        signature = f"{[(t.numel(), t.dtype) for t in tensors]} {operation} {root}"
        words = [values.look(own).removeprefix("Tensor ")] if values.is_tensor(own) else []
    words += [operation] * (operation not in ("", "SUM")) + [f"root {root}"] * (root is not None)
    words += [f"from rank {pair[0]} to {pair[1]}"] if pair else []
    context.is_bound |= bool(arguments.get("device_ids"))
    tensor = own if values.is_tensor(own) else None
    group, tag = arguments.get("group"), arguments.get("tag", 0)
    words += [f"tag {tag}"] if tag else []
    record(kind, group, signature, ", ".join(words), tensor, pair=pair, tag=tag)


def _recording(kind: str, signature: inspect.Signature) -> Call:
    def call(real: Call, /, *args: Any, **kwargs: Any) -> Any:
        if not _is_muted():
            with contextlib.suppress(TypeError):  # torch words a wrong call itself
                bound = signature.bind(*args, **kwargs)
                bound.apply_defaults()
                _describe(kind, bound.arguments)
        with muted():
            return real(*args, **kwargs)

    return call


def _patch_c10d(c10d: Any) -> None:
    for kind in _COMPARED:
        if hasattr(c10d, kind):
            wrap(c10d, kind, _recording(kind, inspect.signature(getattr(c10d, kind))))


def _joining(step: int) -> Call:
    """A rank that has joined shadows the others' collectives in native code."""

    def call(real: Call, /, *args: Any) -> Any:
        global _joins
        if step > 0:
            state.emit(Joined())
        try:
            return real(*args)
        finally:
            _joins += step

    return call


def _patch_join(module: Any) -> None:
    wrap(module.Join, "__enter__", _joining(1))
    wrap(module.Join, "__exit__", _joining(-1))


def install() -> None:
    when_imported("torch.distributed.distributed_c10d", _patch_c10d)
    when_imported("torch.distributed.algorithms.join", _patch_join)
