"""Follow the job into the processes that it starts with multiprocessing."""

from __future__ import annotations

import os
import select
import signal
from collections.abc import Callable
from typing import Any

from ..evidence.job import FATAL_SIGNALS, Crash, Died, Launched
from ..evidence.loaders import WorkerFailed
from . import blame, ending, frames, state
from .devices import context, handoffs
from .hooks import when_imported, wrap
from .loaders import module_state, pickling

Call = Callable[..., Any]
_BAGGAGE = "ddpdoctor"
_RANK_MARK = "_ddpdoctor_is_rank"
_QUIET_PIPE = 0.3
_imported_main = False
_launcher_globals: module_state.Snapshot = {}


def _target_name(process: Any) -> str:
    target = getattr(process, "_target", None)
    return f"{getattr(target, '__module__', '')}.{getattr(target, '__name__', '')}"


def _is_rank(process: Any) -> bool:
    return _target_name(process) == "torch.multiprocessing.spawn._wrap"


def _is_loader_worker(process: Any) -> bool:
    return _target_name(process).endswith("._worker_loop")


def payload(process: Any) -> dict[str, Any]:
    """What a process is given, under the names that the user wrote."""
    if _is_rank(process):
        return {"fn": process._args[0], "args": process._args[2]}
    own = {name: value for name, value in vars(process).items() if not name.startswith("_")}
    given = {name: getattr(process, f"_{name}", None) for name in ("target", "args", "kwargs")}
    return {**given, **{f"{type(process).__name__}.{name}": value for name, value in own.items()}}


def _start(real: Call, process: Any) -> None:
    state.refuse_in_reimport("starts a process")
    setattr(process, _RANK_MARK, _is_rank(process))  # starting deletes the target
    if _is_loader_worker(process):
        context.opened |= context.kind == "npu"  # torch_npu initialises before it starts workers
    elif context.kind and not state.scanning:
        handoffs.note_process(process, payload(process))
    try:
        real(process)
    except Exception as error:
        in_pickle = any(f.file.endswith("reduction.py") for f in frames.frames_of(error))
        if in_pickle and not state.is_loading():
            culprits = pickling.culprits(payload(process))
            error.ddpdoctor_culprits = culprits  # type: ignore[attr-defined]
        raise


def _join(real: Call, process: Any, *args: Any, **kwargs: Any) -> None:
    real(process, *args, **kwargs)
    status = process.exitcode
    is_ours = state.is_loading() or state.scanning
    if status and not is_ours and status != -signal.SIGTERM:
        is_rank = getattr(process, _RANK_MARK, False)
        if is_rank or -status in FATAL_SIGNALS:
            state.emit(Died(process.pid, status, main=is_rank))


def _bootstrap(real: Call, process: Any, *args: Any, **kwargs: Any) -> Any:
    if state.is_loading() or state.scanning or _is_loader_worker(process):
        state.is_worker = True
        return real(process, *args, **kwargs)
    frames.arm_stack_dumps()
    module_state.note_what_was_lost(_launcher_globals)
    if _is_rank(process):
        state.rank = process._args[1]
        state.take_part()
    body = process.run
    process.run = lambda: ending.run(body, _is_rank(process))
    return real(process, *args, **kwargs)


def _start_ranks(
    real: Call, fn: Any, args: Any = (), nprocs: int = 1, *rest: Any, **kw: Any
) -> Any:
    state.refuse_in_reimport("starts its ranks")
    state.emit(Launched(nprocs, nprocs, state.plan.world_size or nprocs))
    return real(fn, args, nprocs, *rest, **kw)


def _preparation_data(real: Call, name: str) -> dict[str, Any]:
    data: dict[str, Any] = real(name)
    snapshot = {} if state.is_loading() else module_state.snapshot()
    data[_BAGGAGE] = (state.trial, state.rank, state.world_size, snapshot)
    return data


def _prepare(real: Call, data: dict[str, Any]) -> None:
    global _imported_main, _launcher_globals
    if _BAGGAGE in data:
        state.trial, state.rank, state.world_size, _launcher_globals = data[_BAGGAGE]
        state.is_worker = state.trial is not None
    real(data)
    _imported_main = True


def _child_main(real: Call, pipe: int, *args: Any) -> Any:
    """The whole life of a process that was spawned, or made by the fork server."""
    frames.arm_stack_dumps()
    spare = os.dup(pipe)
    try:
        status = real(pipe, *args)
    except BaseException as error:
        _report_failed_start(error)
        # The parent blocks for ever on a large dataset that nobody reads.
        while select.select([spare], [], [], _QUIET_PIPE)[0] and os.read(spare, 1 << 20):
            pass
        if state.trial is None:
            raise
        status = 1
    if state.trial is not None:
        os._exit(status)  # tearing torch down takes a second
    return status


def _report_failed_start(error: BaseException) -> None:
    failure = blame.failure_of(error)
    if state.trial is not None:
        stage = "unpickle" if _imported_main else "import"
        state.emit(WorkerFailed(state.trial.id, stage, failure))
    else:
        state.emit(Crash("exception" if _imported_main else "reimport", failure, main=False))


def _patch_process(module: Any) -> None:
    wrap(module.BaseProcess, "start", _start)
    wrap(module.BaseProcess, "join", _join)
    wrap(module.BaseProcess, "_bootstrap", _bootstrap)


def _patch_spawn(module: Any) -> None:
    wrap(module, "get_preparation_data", _preparation_data)
    wrap(module, "prepare", _prepare)
    wrap(module, "_main", _child_main)


def _patch_torch_spawn(module: Any) -> None:
    wrap(module, "start_processes", _start_ranks)


def install() -> None:
    when_imported("multiprocessing.process", _patch_process)
    when_imported("multiprocessing.spawn", _patch_spawn)
    when_imported("torch.multiprocessing.spawn", _patch_torch_spawn)
