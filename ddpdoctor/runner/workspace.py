"""Lay out an attempt's scratch folder, and the environment in which the job runs."""

from __future__ import annotations

import contextlib
import os
import shlex
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

from ..errors import WrongUse
from ..evidence.base import encode
from ..protocol.journal import entry
from ..protocol.leftovers import remove_folder
from ..protocol.plan import DEVICE_LISTS, Plan, RunFolder
from . import PACKAGE, batch, caches
from .guard.denials import RESERVE_BYTES
from .guard.wrappers import TASK_LAUNCHERS
from .target import Target

_SITECUSTOMIZE = PACKAGE / "probe" / "sitecustomize.py"
# The guard makes the job's Unix sockets in there, and their names may have 107 bytes.
_LONGEST_TEMP_PATH = 45
_AMPLE_BYTES = 256 << 20
_CLEARED = (
    *("SLURM_", "TORCHELASTIC_"),
    *("PADDLE_TRAINER", "PADDLE_MASTER", "PADDLE_CURRENT_ENDPOINT"),
    *("GROUP_RANK", "GROUP_WORLD_SIZE", "ROLE_RANK", "ROLE_WORLD_SIZE", "NODE_RANK"),
    *("LOCAL_RANK", "LOCAL_WORLD_SIZE", "WORLD_SIZE", "PYTHONINSPECT"),
)
# Unless an MPI launcher has started ddpdoctor, these are settings that MPI may need to start here.
_OF_MPI = ("OMPI_", "PMI_", "PMIX_", "MV2_")
_MPI_RANKS = {"OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK", "MV2_COMM_WORLD_RANK"}
_KEPT = ("SLURM_TMPDIR", "SLURM_CPUS_PER_TASK", "SLURM_CPUS_ON_NODE")


@contextlib.contextmanager
def create(plan: Plan, target: Target) -> Iterator[tuple[RunFolder, dict[str, str]]]:
    """Also sets `plan.caches` and `plan.shells_devices`."""
    folder = RunFolder(os.path.realpath(_new_folder()))
    try:
        yield folder, _fill(folder, plan, target)
    finally:
        remove_folder(folder.root)


def _fill(folder: RunFolder, plan: Plan, target: Target) -> dict[str, str]:
    for path in (folder.layer, folder.tmp, folder.boot, folder.shims, folder.notes):
        os.mkdir(path)
    environment = _environment(folder, plan, target)
    plan.caches = caches.prefixes(environment, [Path(), target.folder])
    _lay_patches(folder, plan)
    _write_shims(folder, plan.python, target)
    with open(folder.reserve, "wb") as reserve:
        os.posix_fallocate(reserve.fileno(), 0, RESERVE_BYTES)
    source = _SITECUSTOMIZE.read_text().replace("PACKAGE = ''", f"PACKAGE = {str(PACKAGE)!a}")
    Path(folder.boot, "sitecustomize.py").write_text(source)
    Path(folder.plan).write_bytes(encode(plan))
    return environment


def _lay_patches(folder: RunFolder, plan: Plan) -> None:
    """As if the job had written them."""
    for path, content in plan.patched.items():
        copy = Path(folder.layer + path)
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_bytes(content.encode("latin-1"))
    Path(folder.journal).write_bytes(b"".join(entry("own", path) for path in plan.patched))


def _new_folder() -> str:
    """In the first place that has room, and where compiled kernels can be loaded from."""
    places = [os.environ.get("TMPDIR") or "/tmp", "/tmp", "/var/tmp", "/dev/shm"]
    for parent in sorted(map(os.path.realpath, places), key=_drawbacks):
        with contextlib.suppress(OSError):
            if len(os.fsencode(parent)) <= _LONGEST_TEMP_PATH and _free(parent) > 2 * RESERVE_BYTES:
                return tempfile.mkdtemp(prefix="ddpdoctor-", dir=parent)
    raise WrongUse("there is no folder for scratch files", "Set TMPDIR to one that can be written")


def _free(folder: str) -> int:
    return shutil.disk_usage(folder).free


def _drawbacks(folder: str) -> tuple[bool, bool]:
    """Shared memory comes last, since the job needs it."""
    if folder == "/dev/shm" or not os.path.isdir(folder):
        return True, True
    return _free(folder) < _AMPLE_BYTES, bool(os.statvfs(folder).f_flag & os.ST_NOEXEC)


def inherited(ours: Mapping[str, str]) -> dict[str, str]:
    """Less what says that ddpdoctor itself is a rank."""
    cleared = _CLEARED + (_OF_MPI if _MPI_RANKS & ours.keys() else ())
    return {
        name: value
        for name, value in ours.items()
        if name in _KEPT or not (name == "RANK" or name.startswith(cleared))
    }


def _environment(folder: RunFolder, plan: Plan, target: Target) -> dict[str, str]:
    environment = inherited(os.environ)
    plan.shells_devices = {n: environment[n] for n in DEVICE_LISTS.values() if n in environment}
    if target.is_shell:
        environment.update(batch.missing_commands())
    if target.batch is not None:
        environment = {"SLURM_TMPDIR": folder.tmp, **environment, **batch.variables(target.batch)}
    environment.update(target.variables)
    for name in target.unset:
        environment.pop(name, None)
    if plan.adds_launcher:  # the user's settings for torchrun are not for a line of ours
        environment = {n: value for n, value in environment.items() if not n.startswith("PET_")}
    if "MASTER_ADDR" in environment:
        environment["MASTER_ADDR"] = "127.0.0.1"
    path = [folder.shims, os.path.dirname(plan.python), environment.get("PATH", os.defpath)]
    environment.update(PATH=os.pathsep.join(path), PYTHONUNBUFFERED="1", GIT_OPTIONAL_LOCKS="0")
    return environment


def _write_shims(folder: RunFolder, python: str, target: Target) -> None:
    """Programs that a launch script takes for granted, and this machine may not have."""
    interpreter = shlex.quote(python)
    bodies = {
        "torchrun": f'exec {interpreter} -m torch.distributed.run "$@"',
        **dict.fromkeys(TASK_LAUNCHERS, ""),  # the guard runs their commands
        **dict.fromkeys(("python", "python3"), f'exec {interpreter} "$@"'),
    }
    if target.is_shell:
        for name in ("accelerate", "deepspeed"):
            if not shutil.which(name) and not shutil.which(name, path=os.path.dirname(python)):
                bodies[name] = f'exec {interpreter} -m {name} "$@"'
    if target.batch is not None:
        bodies["scontrol"] = batch.SCONTROL
    for name, body in bodies.items():
        shim = Path(folder.shims, name)
        shim.write_bytes(os.fsencode(f"#!/bin/sh\n{body}\n"))
        shim.chmod(0o700)
