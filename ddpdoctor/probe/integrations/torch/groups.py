"""Process groups whose rendezvous stays on this machine."""

from __future__ import annotations

import contextlib
import datetime
import os
import re
import zlib
from typing import Any

from ....evidence.job import Launched
from ...core import events
from ...core.patching import Call, replace, wrap
from ...core.process import process
from ...devices.context import context
from ...launch import rendezvous
from ...lifecycle.children import SpawnedRank
from . import fake_group

_C10D = "torch.distributed.distributed_c10d"
_RENDEZVOUS = "torch.distributed.rendezvous"
# Ranks wait for each other while one of them is examined; the job's own time-out must not end that.
_PATIENCE = datetime.timedelta(days=1)


def _local_store(base: Any) -> type:
    class TCPStore(base):  # type: ignore[misc]
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            names = ("host_name", "port", "world_size", "is_master", "timeout", "wait_for_workers")
            kwargs.update(zip(names, args), host_name=rendezvous.LOOPBACK, timeout=_PATIENCE)
            if process.plan.makes_up_peers:
                kwargs["wait_for_workers"] = False
            if kwargs["port"]:
                if kwargs.get("is_master") and kwargs["port"] != rendezvous.port_for("launcher"):
                    rendezvous.note_if_in_use(kwargs["port"])
                kwargs["port"] = rendezvous.port_for(kwargs["port"])
            super().__init__(**kwargs)
            # Clients are told the port of a store that chose its own.
            with contextlib.suppress(FileExistsError):
                os.symlink(str(self.port), process.folder.note(f"port-{process.stage}-{self.port}"))

    return TCPStore


def _scratch_store(base: Any) -> type:
    class FileStore(base):  # type: ignore[misc]
        def __init__(self, file_name: str, *args: Any, **kwargs: Any) -> None:
            name = zlib.crc32(os.fsencode(os.path.abspath(file_name)))
            super().__init__(process.folder.note(f"store-{process.stage}-{name}"), *args, **kwargs)

    return FileStore


def _init_process_group(real: Call, *args: Any, **kwargs: Any) -> Any:
    import torch.distributed as dist

    kwargs.update(zip(("backend", "init_method", "timeout", "world_size", "rank", "store"), args))
    kwargs["timeout"] = _PATIENCE
    size = kwargs.get("world_size", -1)
    if not isinstance(size, int) or size < 0:
        size = int(os.environ.get("WORLD_SIZE") or 1)
    store = kwargs.get("init_method") or ""
    size = int(next(iter(re.findall(r"world_size=(\d+)", store)), size))
    with rendezvous.joining(size, dist.get_rank):
        if process.plan.makes_up_peers:
            return fake_group.join(real, kwargs, size)
        return real(**kwargs)


def _new_group(real: Call, *args: Any, **kwargs: Any) -> Any:
    kwargs.update(zip(("ranks", "timeout", "backend"), args), timeout=_PATIENCE)
    if process.plan.makes_up_peers:
        kwargs.update(backend=fake_group.BACKEND, pg_options=None)
    return real(**kwargs)


def _set_timeout(real: Call, timeout: Any, group: Any = None) -> None:
    real(_PATIENCE, group)


def _destroy_process_group(real: Call, *args: Any, **kwargs: Any) -> Any:
    if not any((*args, *kwargs.values())) and not process.is_loading():
        events.leaving_group.emit()
    return real(*args, **kwargs)


def spawned_rank(target: str, arguments: Any) -> SpawnedRank | None:
    if target != "torch.multiprocessing.spawn._wrap":
        return None
    return SpawnedRank(arguments[1], {"fn": arguments[0], "args": arguments[2]})


def _start_ranks(
    real: Call, fn: Any, args: Any = (), nprocs: int = 1, *rest: Any, **kw: Any
) -> Any:
    process.refuse_in_reimport("starts its ranks")
    launched = Launched(nprocs, nprocs, process.plan.world_size or nprocs * process.seat.real_size)
    # The script may have asked how many devices there are, and the stand-in made that up.
    is_counted = context.simulated and context.was_counted and nprocs == context.count
    launched.is_size_known = bool(process.plan.world_size) or not is_counted
    process.emit(launched)
    return real(fn, args, nprocs, *rest, **kw)


def connect_to_store(address: str, port: int, is_host: bool, timeout: datetime.timedelta) -> Any:
    """The store of the torchrun that started ddpdoctor itself."""
    import torch

    # torch.distributed's own name for it leads to the job's private, loopback stores.
    native = torch._C._distributed_c10d.TCPStore
    return native(address, port, None, is_host, timeout, wait_for_workers=False)


_RANKS = "the job's ranks"
PATCHES = [
    wrap("torch.multiprocessing.spawn", "start_processes", _start_ranks, _RANKS),
    replace(_RENDEZVOUS, "TCPStore", _local_store, _RANKS, also_in="torch.distributed"),
    replace(_RENDEZVOUS, "FileStore", _scratch_store, _RANKS, also_in="torch.distributed"),
    wrap(_C10D, "init_process_group", _init_process_group, _RANKS),
    wrap(_C10D, "new_group", _new_group),
    wrap(_C10D, "set_timeout", _set_timeout),
    wrap(_C10D, "destroy_process_group", _destroy_process_group),
]
