"""torch's fake process group, with answers that are as like the real ones as one rank can make."""

from __future__ import annotations

import contextlib
import functools
import importlib
import inspect
import io
import os
import pickle
import sys
import threading
from itertools import takewhile
from typing import Any

from ....evidence.base import Attribution
from ...core import frames, patching
from ...core.patching import Call, replace, wrap
from ...core.process import process
from ...launch import made_up_peers
from ...training import too_large

BACKEND = "fake"
_C10D = "torch.distributed.distributed_c10d"
# Larger broadcasts carry weights, whose values decide nothing.
_MOST_SHARED_ELEMENTS = 1 << 20
_WITHOUT_ANSWER = ("barrier", "monitored_barrier")
_FROM_ONE_RANK = ("broadcast", "broadcast_object_list", "scatter_object_list")
_FROM_THE_OTHERS = (
    "all_reduce all_reduce_coalesced reduce all_gather all_gather_into_tensor all_gather_single "
    "all_gather_object gather gather_object scatter reduce_scatter reduce_scatter_tensor "
    "reduce_scatter_single all_to_all all_to_all_single recv irecv recv_object_list"
)
# By call, the arguments that take its result. Before torch 2.13, the fake group may not write them.
_RECEIVING = {
    "gather": "gather_list",
    "scatter": "tensor",
    "reduce_scatter": "output",
    "reduce_scatter_tensor": "output",
    "all_to_all": "output_tensor_list",
    "all_to_all_single": "output",
}
_ASKING_THE_GROUP = (
    "/distributed/distributed_c10d.py",
    "/distributed/_functional_collectives.py",
    "/distributed/checkpoint/utils.py",
    "/distributed/pipelining/stage.py",
    "/torch/autograd/graph.py",
)
# By thread: a call that is made of others is answered once.
_inside = threading.local()


def join(real: Call, arguments: dict[str, Any], size: int) -> None:
    """In the place of `init_process_group`."""
    dist = sys.modules["torch"].distributed
    try:
        importlib.import_module("torch.testing._internal.distributed.fake_pg")
    except ImportError as error:
        raise made_up_peers.CannotMakeUpPeers("this torch has no fake process group") from error
    rank = arguments.get("rank", -1)
    if not isinstance(rank, int) or rank < 0:
        rank = int(os.environ.get("RANK", process.rank))
    real(BACKEND, store=dist.HashStore(), rank=rank, world_size=size)
    made_up_peers.joined(rank, size)


def _sent_by_first(kind: str, arguments: dict[str, Any]) -> bytes:
    if kind != "broadcast":
        return pickle.dumps(
            arguments.get("object_list", arguments.get("scatter_object_input_list"))
        )
    content, tensor = io.BytesIO(), arguments["tensor"]
    if tensor.numel() <= _MOST_SHARED_ELEMENTS:
        sys.modules["torch"].save(tensor.detach().cpu().clone(), content)
    return content.getvalue()


def _take(kind: str, arguments: dict[str, Any], content: bytes, position: int) -> None:
    if kind == "broadcast_object_list":
        arguments["object_list"][:] = pickle.loads(content)
    elif kind == "scatter_object_list":
        arguments["scatter_object_output_list"][0] = pickle.loads(content)[position]
    elif content:
        sent, own = sys.modules["torch"].load(io.BytesIO(content)), arguments["tensor"].detach()
        if sent.numel() == own.numel():
            own.copy_(sent.view(own.shape))


def _answer(kind: str, arguments: dict[str, Any], group: Any) -> bool:
    """Whether that completes the call. If not, the fake group's own answer is the rest of it."""
    dist = sys.modules["torch"].distributed
    members = dist.get_process_group_ranks(group)
    source = arguments.get("src")
    source = members[arguments.get("group_src") or 0] if source is None else source
    is_firsts = kind in _FROM_ONE_RANK and source == 0
    content = _sent_by_first(kind, arguments) if is_firsts and process.rank == 0 else b""
    has_first = 0 in members and "recv" not in kind
    name = f"{getattr(group, 'group_name', '')}-{kind}"
    sent = made_up_peers.exchange(name, content) if has_first else None
    if is_firsts and sent is not None:
        too_large.follow_others()
        if process.rank or kind == "scatter_object_list":
            _take(kind, arguments, sent, members.index(process.rank))
    elif kind not in _WITHOUT_ANSWER and ("object" in kind or not _is_torchs_own_call()):
        made_up_peers.note_made_up_answer(kind)
    if kind in ("all_reduce", "reduce") and arguments["op"] == dist.ReduceOp.SUM:
        with contextlib.suppress(RuntimeError):  # a truth value stays as it is
            arguments["tensor"].detach().mul_(len(members))
    elif kind in ("recv", "irecv"):
        _zero(arguments["tensor"])
    elif kind in _RECEIVING and _leaves_results_unwritten():
        _zero(arguments[_RECEIVING[kind]])
    return kind == "monitored_barrier" or (kind in _FROM_ONE_RANK and "object" in kind)


@functools.cache
def _leaves_results_unwritten() -> bool:
    """Then they hold whatever was in that memory, which may be NaN."""
    torch = sys.modules["torch"]
    group, result = torch.distributed.group.WORLD, torch.zeros(1, device="cpu")
    group._reduce_scatter_base(result, torch.ones(group.size(), device="cpu"))
    return not result.item()


def _zero(results: Any) -> None:
    for tensor in results if isinstance(results, (list, tuple)) else [results]:
        if tensor is not None:
            tensor.detach().zero_()


def _with_defined_result(real: Call, /, *args: Any, **kwargs: Any) -> Any:
    """For the functional collectives, which DTensor uses."""
    result = real(*args, **kwargs)
    if process.plan.makes_up_peers and _leaves_results_unwritten():
        _zero(result)
    return result


def _is_torchs_own_call() -> bool:
    """As FSDP's, which moves only weights and gradients."""
    callers = (frame.file for frame in reversed(frames.stack()))
    caller = next((f for f in callers if not f.endswith(("_c10d.py", "c10d_logger.py"))), "")
    return "/torch/distributed/" in caller


def _answering(kind: str, original: Call) -> Call:
    signature = inspect.signature(original)

    def call(real: Call, /, *args: Any, **kwargs: Any) -> Any:
        dist = sys.modules["torch"].distributed
        try:
            bound = signature.bind(*args, **kwargs)
        except TypeError:  # torch words a wrong call itself
            return real(*args, **kwargs)
        bound.apply_defaults()
        group = bound.arguments.get("group") or dist.group.WORLD
        if getattr(_inside, "is_on", False) or not isinstance(group, dist.ProcessGroup):
            return real(*args, **kwargs)
        if _answer(kind, bound.arguments, group):
            return None
        _inside.is_on = True
        try:
            return real(*args, **kwargs)
        finally:
            _inside.is_on = False

    return patching.wrapping(original, call) if process.plan.makes_up_peers else original


def _accept_plan(real: Call, /, *args: Any, **kwargs: Any) -> Any:
    """A sharded checkpoint lacks the shards of the ranks that do not run."""
    verdict = real(*args, **kwargs)
    if not process.plan.makes_up_peers:
        return verdict
    return [] if isinstance(verdict, list) else True


def _keep_gradients(state: None, bucket: Any) -> Any:
    done = sys.modules["torch"].futures.Future()
    done.set_result(bucket.buffer())
    return done


def _ddp(real: Call, model: Any, /, *args: Any, **kwargs: Any) -> None:
    """DDP's reducer needs a result from each all_reduce, which the fake group does not give."""
    real(model, *args, **kwargs)
    if process.plan.makes_up_peers and hasattr(model, "reducer"):
        sys.modules["torch"].distributed._register_comm_hook(model.reducer, None, _keep_gradients)


def _register_hook(real: Call, /, *args: Any, **kwargs: Any) -> None:
    if not process.plan.makes_up_peers:
        real(*args, **kwargs)


def explain(error: BaseException) -> Attribution | None:
    """torch's own distributed code may trip over what the fake group answers."""
    if not (process.plan.makes_up_peers and process.has_group()):
        return None
    failure = frames.describe(error)
    below = list(takewhile(lambda frame: not frame.user, reversed(failure.frames)))
    if failure.simulated or not any(frame.file.endswith(_ASKING_THE_GROUP) for frame in below):
        return None
    why = f"torch raised {failure.short_headline} with made-up peers, and may not with real ones"
    return Attribution("world-size", "guessed", why)


_DDP = "torch.nn.parallel.distributed"
PATCHES = [
    wrap(_DDP, "DistributedDataParallel.__init__", _ddp),
    wrap(_DDP, "DistributedDataParallel.register_comm_hook", _register_hook),
    wrap(_DDP, "DistributedDataParallel._register_builtin_comm_hook", _register_hook),
    *(
        replace(_C10D, kind, functools.partial(_answering, kind))
        for kind in (*_WITHOUT_ANSWER, *_FROM_ONE_RANK, *_FROM_THE_OTHERS.split())
    ),
    *(
        wrap("torch.distributed._functional_collectives", name, _with_defined_result)
        for name in ("reduce_scatter_tensor", "all_to_all_single")
    ),
    wrap("torch.distributed.checkpoint.default_planner", "_validate_global_plan", _accept_plan),
]
