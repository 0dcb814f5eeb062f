"""Follow the job into the processes that it starts with multiprocessing."""

from __future__ import annotations

import contextlib
import os
import pickle
import select
import signal
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from ...evidence.job import FATAL_SIGNALS, Crash, Died, OnlyWhenImported
from ...evidence.loaders import Stage, WorkerFailed
from ..core import attribution, events, frames, import_hooks, patching, stack_dumps
from ..core.patching import Call, wrap
from ..core.process import process
from ..core.registry import Event, Registry
from ..introspect import source
from . import stopping

_PREPARATION_KEY = "ddpdoctor"
_RANK_MARK = "_ddpdoctor_is_rank"
_QUIET_PIPE = 0.3


class SpawnedRank(NamedTuple):
    rank: int
    # What it is given, under the names that the user wrote.
    payload: dict[str, Any]


# The names of the functions that loaders' workers run.
WORKER_FUNCTIONS: Registry[str] = Registry()
# Each gets the name and arguments of a process's target, and answers if that starts a rank.
RANK_TARGETS: Event[Callable[[str, Any], SpawnedRank | None]] = Event()
# Set once a spawned child has imported the script.
_has_imported_main = threading.Event()


def _target_name(child: Any) -> str:
    target = getattr(child, "_target", None)
    return f"{getattr(target, '__module__', '')}.{getattr(target, '__name__', '')}"


def _is_loader_worker(child: Any) -> bool:
    return _target_name(child).rpartition(".")[2] in WORKER_FUNCTIONS


def _as_rank(child: Any) -> SpawnedRank | None:
    found: SpawnedRank | None = RANK_TARGETS.ask(_target_name(child), getattr(child, "_args", ()))
    return found


def _payload(child: Any) -> dict[str, Any]:
    """What a process is given, under the names that the user wrote."""
    if (spawned := _as_rank(child)) is not None:
        return spawned.payload
    own = {name: value for name, value in vars(child).items() if not name.startswith("_")}
    given = {name: getattr(child, f"_{name}", None) for name in ("target", "args", "kwargs")}
    return {**given, **{f"{type(child).__name__}.{name}": value for name, value in own.items()}}


def _start(real: Call, child: Any) -> None:
    process.refuse_in_reimport("starts a process")
    setattr(child, _RANK_MARK, _as_rank(child) is not None)  # starting deletes the target
    if _is_loader_worker(child):
        events.worker_starting.emit()
    else:
        events.child_starting.emit(child, _payload(child))
    try:
        real(child)
    except Exception as error:
        in_pickle = any(f.file.endswith("reduction.py") for f in frames.frames_of(error))
        if in_pickle and not process.is_loading():
            culprits = events.child_not_pickled.ask(_payload(child)) or []
            error.ddpdoctor_culprits = culprits  # type: ignore[attr-defined]
        raise


def _join(real: Call, child: Any, *args: Any, **kwargs: Any) -> None:
    real(child, *args, **kwargs)
    status = child.exitcode
    is_ours = process.is_examining()
    if status and not is_ours and status != -signal.SIGTERM:
        is_rank = getattr(child, _RANK_MARK, False)
        if is_rank or -status in FATAL_SIGNALS:
            process.emit(Died(child.pid, status, main=is_rank))


def _bootstrap(real: Call, child: Any, *args: Any, **kwargs: Any) -> Any:
    if process.is_examining() or _is_loader_worker(child):
        process.become_worker()
        return real(child, *args, **kwargs)
    stack_dumps.arm()
    events.child_started.emit()
    spawned = _as_rank(child)
    if spawned is not None:
        process.become_rank(spawned.rank)
    body = child.run
    child.run = lambda: stopping.run(body, is_main=spawned is not None)
    return real(child, *args, **kwargs)


def _preparation_data(real: Call, name: str) -> dict[str, Any]:
    return {**real(name), _PREPARATION_KEY: process.for_child()}


def _prepare(real: Call, data: dict[str, Any]) -> None:
    if _PREPARATION_KEY in data:
        process.inherit(*data[_PREPARATION_KEY])
    with import_hooks.without_collections() if process.trial else contextlib.nullcontext():
        real(data)
    _has_imported_main.set()


def _child_main(real: Call, pipe: int, *args: Any) -> Any:
    """The whole life of a process that was spawned, or made by the fork server."""
    stack_dumps.arm()
    spare = os.dup(pipe)
    try:
        status = real(pipe, *args)
    except BaseException as error:
        _report_failed_start(error)
        # The parent blocks for ever on a large dataset that nobody reads.
        while select.select([spare], [], [], _QUIET_PIPE)[0] and os.read(spare, 1 << 20):
            pass
        if process.trial is None:
            raise
        status = 1
    if process.trial is not None:
        os._exit(status)  # tearing a framework down takes a second
    return status


def _start_server(real: Call, server: Any) -> None:
    if server._forkserver_pid is None:
        with open(process.folder.note(f"server-{os.getpid()}"), "wb") as file:
            pickle.dump(process.for_child(), file)
    real(server)


def _import_in_server(real: Call, path: str) -> None:
    """Newer Pythons have the job's fork server import the script, once for all its children."""
    with open(process.folder.note(f"server-{os.getppid()}"), "rb") as file:
        process.inherit(*pickle.load(file))
    try:
        real(path)
    except BaseException as error:
        _report_failed_start(error)
        raise


def _report_failed_start(error: BaseException) -> None:
    failure = attribution.failure_of(error)
    place = next((frame for frame in failure.frames if frame.user), None)
    if place is not None and source.is_only_for_import(place.file, place.line):
        process.emit(OnlyWhenImported(place))
    if process.trial is not None:
        stage: Stage = "unpickle" if _has_imported_main.is_set() else "import"
        process.emit(WorkerFailed(process.trial.id, stage, failure))
    else:
        process.emit(
            Crash("exception" if _has_imported_main.is_set() else "reimport", failure, main=False)
        )


def install() -> None:
    patching.install(
        wrap("multiprocessing.process", "BaseProcess.start", _start),
        wrap("multiprocessing.process", "BaseProcess.join", _join),
        wrap("multiprocessing.process", "BaseProcess._bootstrap", _bootstrap, "child processes"),
        wrap("multiprocessing.spawn", "get_preparation_data", _preparation_data, "spawned workers"),
        wrap("multiprocessing.spawn", "prepare", _prepare, "spawned workers"),
        wrap("multiprocessing.spawn", "_main", _child_main),
        wrap("multiprocessing.spawn", "import_main_path", _import_in_server),
        wrap("multiprocessing.forkserver", "ForkServer.ensure_running", _start_server),
    )
