"""Move every rendezvous to a free loopback port, and learn which rank this process is."""

from __future__ import annotations

import contextlib
import errno
import linecache
import os
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any

from ...evidence.base import Attribution
from ...evidence.job import Rendezvous
from ...evidence.rehearsal import PortInUse, WantsLauncher
from ..core import attribution, frames, patching
from ..core.patching import Call, wrap
from ..core.process import process
from ..core.registry import Registry
from ..introspect import source

LOOPBACK = "127.0.0.1"
_LAUNCHER_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
_SCHEDULER_PREFIXES = ("SLURM_", "OMPI_", "PMI_")


# The call by which a script joins other ranks, as its source has it.
JOINING_CALLS: Registry[str] = Registry()
# A framework's files that read the launcher's variables on the script's behalf.
VARIABLE_READERS: Registry[str] = Registry()
# The launcher's variables that the script looked for and did not find.
_missed_variables: set[str] = set()


def port_for(name: object) -> int:
    """A free port, the same for all processes of the job that ask by this name."""
    import socket

    note = process.folder.note(f"port-{process.stage}-{name}")
    with socket.socket() as listener, contextlib.suppress(FileExistsError):
        listener.bind((LOOPBACK, 0))
        os.symlink(str(listener.getsockname()[1]), note)
    return int(os.readlink(note))


def _read_variable(real: Call, environment: Any, name: str) -> str:
    try:
        return str(real(environment, name))
    except KeyError:
        if name in _LAUNCHER_VARIABLES and _asked_by_job():
            _missed_variables.add(name)
            if process.plan.may_ask_for_launcher and not process.has_group() and _can_join_ranks():
                process.emit(WantsLauncher())
        raise


def _can_join_ranks() -> bool:
    """Whether the script has code to join a group, and none to start its ranks itself."""
    texts = ["".join(linecache.getlines(module.__file__)) for _, module in source.user_modules()]
    joins = any(call in text for text in texts for call in JOINING_CALLS)
    return joins and not any(
        re.search(r"\b(spawn|start_processes|Process)\(", text) for text in texts
    )


def note_if_in_use(port: int) -> None:
    """We move the job to a free port, but the real job would meet whoever has this one."""
    import socket

    if process.plan.command == "rehearse" and process.claim(f"asked-{port}"):
        with socket.socket() as listener:
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            try:
                listener.bind((LOOPBACK, port))
            except OSError as error:
                if error.errno == errno.EADDRINUSE:
                    process.emit(PortInUse(port, frames.caller()))


def _asked_by_job() -> bool:
    for frame in reversed(frames.stack()):
        if not frame.file.endswith(("/os.py", "/_collections_abc.py")):
            return frame.user or frame.file.endswith(tuple(VARIABLE_READERS))
    return False


def _explain_missing_scheduler(error: BaseException) -> Attribution | None:
    if isinstance(error, KeyError) and str(error).strip("'").startswith(_SCHEDULER_PREFIXES):
        return Attribution(
            "guard",
            "seen",
            f"the script needs the scheduler's variable {error}, which ddpdoctor clears so as "
            "not to join a real job. Name its batch script, or its srun or mpirun line",
        )
    return None


@contextlib.contextmanager
def joining(size: int, get_rank: Callable[[], int]) -> Iterator[None]:
    """Around the call that joins a process group of this size."""
    process.refuse_in_reimport("joins a process group")
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    place = frames.caller()
    process.emit(Rendezvous(size, False, place))
    yield
    process.join_group(get_rank(), size)
    process.emit(Rendezvous(size, True, place))
    process.take_part()


def install() -> None:
    patching.install(wrap("os", "_Environ.__getitem__", _read_variable))
    attribution.EXPLAINERS.add(_explain_missing_scheduler)
    attribution.SUSPICIONS.add(lambda error: "world-size" if _missed_variables else None)
