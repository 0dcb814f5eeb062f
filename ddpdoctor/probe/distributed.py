"""Move every rendezvous to a free loopback port, and learn which rank this process is."""

from __future__ import annotations

import contextlib
import datetime
import errno
import linecache
import os
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from typing import Any

from ..evidence.job import Rendezvous
from ..evidence.rehearsal import PortInUse, WantsLauncher
from . import blame, frames, source, state
from .hooks import when_imported, wrap

Call = Callable[..., Any]
LOOPBACK = "127.0.0.1"
_LAUNCHER_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
_SCHEDULER_PREFIXES = ("SLURM_", "OMPI_", "PMI_")
# Ranks wait for each other while one of them is examined; the job's own time-out must not end that.
_PATIENCE = datetime.timedelta(days=1)

# The script looked for a launcher's variable and did not find it.
wanted_launcher = False
# Set by the loader capture: datasets may ask for their rank, which needs the group.
before_leaving: Callable[[], None] = lambda: None  # noqa: E731


def port_for(name: object) -> int:
    """A free port, the same for all processes of the job that ask by this name."""
    import socket

    note = state.folder.note(f"port-{name}")
    with socket.socket() as listener, contextlib.suppress(FileExistsError):
        listener.bind((LOOPBACK, 0))
        os.symlink(str(listener.getsockname()[1]), note)
    return int(os.readlink(note))


def _read_variable(real: Call, environment: Any, name: str) -> str:
    global wanted_launcher
    try:
        return str(real(environment, name))
    except KeyError:
        if name in _LAUNCHER_VARIABLES and _asked_by_job():
            wanted_launcher = True
            if state.plan.may_ask_for_launcher and not state.joined_in and _can_join_ranks():
                state.emit(WantsLauncher())
        raise


def _can_join_ranks() -> bool:
    """Whether the script has code to join a group, and none to start its ranks itself."""
    texts = ["".join(linecache.getlines(module.__file__)) for _, module in source.user_modules()]
    joins = any("init_process_group(" in text for text in texts)
    return joins and not any(
        re.search(r"\b(spawn|start_processes|Process)\(", text) for text in texts
    )


def note_if_in_use(port: int) -> None:
    """We move the job to a free port, but the real job would meet whoever has this one."""
    import socket

    if state.plan.command == "rehearse" and state.claim(f"asked-{port}"):
        with socket.socket() as listener:
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            try:
                listener.bind((LOOPBACK, port))
            except OSError as error:
                if error.errno == errno.EADDRINUSE:
                    state.emit(PortInUse(port, frames.caller()))


def _asked_by_job() -> bool:
    for frame in reversed(frames.stack()):
        if not frame.file.endswith(("/os.py", "/_collections_abc.py")):
            return frame.user or frame.file.endswith("/distributed/rendezvous.py")
    return False


def _scheduler_reason(error: BaseException) -> str:
    if isinstance(error, KeyError) and str(error).strip("'").startswith(_SCHEDULER_PREFIXES):
        return (
            f"the script needs the scheduler's variable {error}, which ddpdoctor clears so as "
            "not to join a real job. Let the script accept torchrun's RANK and WORLD_SIZE"
        )
    return ""


def _local_store(base: Any) -> type:
    class TCPStore(base):  # type: ignore[misc]
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            names = ("host_name", "port", "world_size", "is_master", "timeout", "wait_for_workers")
            kwargs.update(zip(names, args), host_name=LOOPBACK, timeout=_PATIENCE)
            if kwargs["port"]:
                if kwargs.get("is_master") and kwargs["port"] != port_for("launcher"):
                    note_if_in_use(kwargs["port"])
                kwargs["port"] = port_for(kwargs["port"])
            super().__init__(**kwargs)
            # Clients are told the port of a store that chose its own.
            with contextlib.suppress(FileExistsError):
                os.symlink(str(self.port), state.folder.note(f"port-{self.port}"))

    return TCPStore


def _scratch_store(base: Any) -> type:
    class FileStore(base):  # type: ignore[misc]
        def __init__(self, file_name: str, *args: Any, **kwargs: Any) -> None:
            name = zlib.crc32(os.fsencode(os.path.abspath(file_name)))
            super().__init__(state.folder.note(f"store-{name}"), *args, **kwargs)

    return FileStore


@contextlib.contextmanager
def joining(size: int, get_rank: Callable[[], int]) -> Iterator[None]:
    state.refuse_in_reimport("joins a process group")
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    place = frames.caller()
    state.emit(Rendezvous(size, False, place))
    yield
    state.rank, state.world_size, state.joined_in = get_rank(), size, os.getpid()
    state.emit(Rendezvous(size, True, place))
    state.take_part()


def _init_process_group(real: Call, *args: Any, **kwargs: Any) -> Any:
    import torch.distributed as dist

    kwargs.update(zip(("backend", "init_method", "timeout", "world_size", "rank", "store"), args))
    kwargs["timeout"] = _PATIENCE
    size = kwargs.get("world_size", -1)
    if not isinstance(size, int) or size < 0:
        size = int(os.environ.get("WORLD_SIZE") or 1)
    store = kwargs.get("init_method") or ""
    size = int(next(iter(re.findall(r"world_size=(\d+)", store)), size))
    with joining(size, dist.get_rank):
        return real(**kwargs)


def _new_group(real: Call, *args: Any, **kwargs: Any) -> Any:
    if len(args) < 2:
        kwargs["timeout"] = _PATIENCE
    return real(*args, **kwargs)


def _set_timeout(real: Call, timeout: Any, group: Any = None) -> None:
    real(_PATIENCE, group)


def _destroy_process_group(real: Call, *args: Any, **kwargs: Any) -> Any:
    if not any((*args, *kwargs.values())) and not state.is_loading():
        before_leaving()
    return real(*args, **kwargs)


def _patch_rendezvous(rendezvous: Any) -> None:
    package: Any = sys.modules["torch.distributed"]
    package.TCPStore = rendezvous.TCPStore = _local_store(rendezvous.TCPStore)
    package.FileStore = rendezvous.FileStore = _scratch_store(rendezvous.FileStore)


def _patch_c10d(c10d: Any) -> None:
    wrap(c10d, "init_process_group", _init_process_group)
    wrap(c10d, "new_group", _new_group)
    wrap(c10d, "set_timeout", _set_timeout)
    wrap(c10d, "destroy_process_group", _destroy_process_group)


def install() -> None:
    wrap(type(os.environ), "__getitem__", _read_variable)
    blame.explainers.append(_scheduler_reason)
    when_imported("torch.distributed.rendezvous", _patch_rendezvous)
    when_imported("torch.distributed.distributed_c10d", _patch_c10d)
