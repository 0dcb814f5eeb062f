"""torchrun's command line, and process groups whose rendezvous stays on this machine."""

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
from ...launch import lines, rendezvous
from ...launch.lines import Launcher, Line
from ...lifecycle.children import SpawnedRank

_C10D = "torch.distributed.distributed_c10d"
_RENDEZVOUS = "torch.distributed.rendezvous"
# Ranks wait for each other while one of them is examined; the job's own time-out must not end that.
_PATIENCE = datetime.timedelta(days=1)


def _local_store(base: Any) -> type:
    class TCPStore(base):  # type: ignore[misc]
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            names = ("host_name", "port", "world_size", "is_master", "timeout", "wait_for_workers")
            kwargs.update(zip(names, args), host_name=rendezvous.LOOPBACK, timeout=_PATIENCE)
            if kwargs["port"]:
                if kwargs.get("is_master") and kwargs["port"] != rendezvous.port_for("launcher"):
                    rendezvous.note_if_in_use(kwargs["port"])
                kwargs["port"] = rendezvous.port_for(kwargs["port"])
            super().__init__(**kwargs)
            # Clients are told the port of a store that chose its own.
            with contextlib.suppress(FileExistsError):
                os.symlink(str(self.port), process.folder.note(f"port-{self.port}"))

    return TCPStore


def _scratch_store(base: Any) -> type:
    class FileStore(base):  # type: ignore[misc]
        def __init__(self, file_name: str, *args: Any, **kwargs: Any) -> None:
            name = zlib.crc32(os.fsencode(os.path.abspath(file_name)))
            super().__init__(process.folder.note(f"store-{name}"), *args, **kwargs)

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
        return real(**kwargs)


def _new_group(real: Call, *args: Any, **kwargs: Any) -> Any:
    if len(args) < 2:
        kwargs["timeout"] = _PATIENCE
    return real(*args, **kwargs)


def _set_timeout(real: Call, timeout: Any, group: Any = None) -> None:
    real(_PATIENCE, group)


def _destroy_process_group(real: Call, *args: Any, **kwargs: Any) -> Any:
    if not any((*args, *kwargs.values())) and not process.is_loading():
        events.leaving_group.emit()
    return real(*args, **kwargs)


def _read_line(line: Line, name: str) -> None:
    options = line.options
    # Its parser takes any prefix that is unambiguous.
    names = [n for n in options if "nproc_per_node".startswith(n) and n[:2] == "np"]
    line.per_node = lines.number(options, *names) if names else 1
    line.port = None if "standalone" in options else line.port
    is_old = name.endswith("launch") and "use_env" not in options
    line.rank_argument = "--local-rank={}" if is_old else ""


def rank_variables(rank: int, ranks: int) -> dict[str, object]:
    return {
        "ROLE_NAME": "default",
        "ROLE_RANK": rank,
        "ROLE_WORLD_SIZE": ranks,
        "TORCHELASTIC_RUN_ID": "ddpdoctor",
        "TORCHELASTIC_RESTART_COUNT": 0,
        "TORCHELASTIC_MAX_RESTARTS": 0,
    }


def spawned_rank(target: str, arguments: Any) -> SpawnedRank | None:
    if target != "torch.multiprocessing.spawn._wrap":
        return None
    return SpawnedRank(arguments[1], {"fn": arguments[0], "args": arguments[2]})


def _start_ranks(
    real: Call, fn: Any, args: Any = (), nprocs: int = 1, *rest: Any, **kw: Any
) -> Any:
    process.refuse_in_reimport("starts its ranks")
    process.emit(Launched(nprocs, nprocs, process.plan.world_size or nprocs))
    return real(fn, args, nprocs, *rest, **kw)


def connect_to_store(address: str, port: int, is_host: bool, timeout: datetime.timedelta) -> Any:
    """The store of the torchrun that started ddpdoctor itself."""
    import torch

    # torch.distributed's own name for it leads to the job's private, loopback stores.
    native = torch._C._distributed_c10d.TCPStore
    return native(address, port, None, is_host, timeout, wait_for_workers=False)


LAUNCHER = Launcher(
    ("torchrun", "torch.distributed.run", "torch.distributed.launch"),
    _read_line,
    "standalone|run_path|virtual_local_rank",
)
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
