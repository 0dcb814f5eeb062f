"""Lay out an attempt's scratch folder, and the environment in which the job runs."""

from __future__ import annotations

import contextlib
import json
import os
import shlex
import shutil
import tempfile
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from ..errors import WrongUse
from ..evidence.base import encode
from ..protocol.commands import GUARDED
from ..protocol.plan import FOLDER_VARIABLE, Plan, RunFolder
from . import keeper, trackers
from .target import Target

_PACKAGE = Path(__file__).parents[1]
_SITECUSTOMIZE = _PACKAGE / "probe" / "sitecustomize.py"
# The name of a Unix socket, which multiprocessing makes in there, may have 107 bytes.
_LONGEST_TEMP_PATH = 45
_LINKED_TEMP_ENTRIES = 500
_CLEARED = (
    *("SLURM_", "OMPI_", "PMI_", "PMIX_", "MV2_", "TORCHELASTIC_", "PET_"),
    *("PADDLE_TRAINER", "PADDLE_MASTER", "PADDLE_CURRENT_ENDPOINT"),
    *("GROUP_RANK", "GROUP_WORLD_SIZE", "ROLE_RANK", "ROLE_WORLD_SIZE", "NODE_RANK"),
    *("LOCAL_RANK", "LOCAL_WORLD_SIZE", "WORLD_SIZE", "PYTHONINSPECT"),
)
_KEPT = ("SLURM_TMPDIR", "SLURM_CPUS_PER_TASK", "SLURM_CPUS_ON_NODE")
# Ninja builds there from files that Python rewrites. Were those diverted, it would build old code.
_BUILD_CACHE = "TORCH_EXTENSIONS_DIR"
# The variable that moves each cache, and its place under the user's cache folder.
_CACHES = {
    "HF_HOME": "huggingface",
    "TORCH_HOME": "torch",
    _BUILD_CACHE: "torch_extensions",
}
_CACHE_PARTS = ("HF_HUB_CACHE", "HF_DATASETS_CACHE", "HUGGINGFACE_HUB_CACHE", "TRANSFORMERS_CACHE")


@contextlib.contextmanager
def create(plan: Plan, target: Target) -> Iterator[tuple[RunFolder, dict[str, str]]]:
    """Also sets `plan.caches`, and completes `plan.writable`, which starts as the user's list."""
    folder = RunFolder(os.path.realpath(_new_folder()))
    try:
        yield folder, _fill(folder, plan, target)
    finally:
        keeper.remove(folder.root)


def inherit(folder: RunFolder, earlier: RunFolder) -> None:
    """Start from the files that an earlier attempt wrote."""
    os.replace(earlier.layer, folder.layer)
    os.replace(earlier.journal, folder.journal)


def _fill(folder: RunFolder, plan: Plan, target: Target) -> dict[str, str]:
    for path in (folder.layer, folder.tmp, folder.boot, folder.shims, folder.notes):
        os.mkdir(path)
    environment = _environment(folder, plan, target)
    caches = _existing_caches(environment, folder, target)
    builds = [caches.pop(_BUILD_CACHE)] if _BUILD_CACHE in caches else []
    plan.writable, plan.caches = [*plan.writable, folder.root, *builds], list(caches.values())
    _link_temp_entries(folder)
    _lay_patches(folder, plan)
    _write_shims(folder, plan.python, environment["PATH"])
    source = _SITECUSTOMIZE.read_text().replace("PACKAGE = ''", f"PACKAGE = {str(_PACKAGE)!a}")
    Path(folder.boot, "sitecustomize.py").write_text(source)
    Path(folder.plan).write_bytes(encode(plan))
    return environment


def _lay_patches(folder: RunFolder, plan: Plan) -> None:
    """As if the job had written them."""
    for path, content in plan.patched.items():
        copy = Path(folder.layer + path)
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_bytes(content.encode("latin-1"))
    Path(folder.journal).write_text("".join(json.dumps(["write", p]) + "\n" for p in plan.patched))


def _new_folder() -> str:
    with contextlib.suppress(OSError):
        if len(os.fsencode(tempfile.gettempdir())) <= _LONGEST_TEMP_PATH:
            return tempfile.mkdtemp(prefix="ddpdoctor-")
    for parent in ("/tmp", "/var/tmp", "/dev/shm"):
        with contextlib.suppress(OSError):
            return tempfile.mkdtemp(prefix="ddpdoctor-", dir=parent)
    raise WrongUse("there is no folder for scratch files", "Set TMPDIR to one that can be written")


def _environment(folder: RunFolder, plan: Plan, target: Target) -> dict[str, str]:
    environment = {
        name: value
        for name, value in os.environ.items()
        if name in _KEPT or not (name == "RANK" or name.startswith(_CLEARED))
    }
    environment.update(target.variables)
    if "MASTER_ADDR" in environment:
        environment["MASTER_ADDR"] = "127.0.0.1"
    path = [folder.shims, os.path.dirname(plan.python), environment.get("PATH", os.defpath)]
    environment.update(
        trackers.variables(folder.tmp),
        PATH=os.pathsep.join(path),
        PYTHONPATH=os.pathsep.join(filter(None, [folder.boot, environment.get("PYTHONPATH")])),
        PYTHONDONTWRITEBYTECODE="1",
        PYTHONUNBUFFERED="1",
        GIT_OPTIONAL_LOCKS="0",
        TMPDIR=folder.tmp,
        **{FOLDER_VARIABLE: folder.root},
    )
    return environment


def _existing_caches(
    environment: dict[str, str], folder: RunFolder, target: Target
) -> dict[str, str]:
    """By their variables. One that does not exist is made in scratch instead."""
    home = environment.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    places = {name: environment.get(name) or f"{home}/{place}" for name, place in _CACHES.items()}
    places.update({name: environment[name] for name in _CACHE_PARTS if environment.get(name)})
    existing = {}
    for name, place in places.items():
        cache = Path(place).resolve()
        if not cache.is_dir():
            environment[name] = os.path.join(folder.tmp, name.lower())
        elif not any(job.resolve().is_relative_to(cache) for job in (Path(), target.folder)):
            existing[name] = str(cache)
    return existing


def _link_temp_entries(folder: RunFolder) -> None:
    """Jobs stage their data under $TMPDIR, and must find it in the private one."""
    with contextlib.suppress(OSError), os.scandir(tempfile.gettempdir()) as entries:
        wanted = (e for e in entries if not e.name.startswith(("ddpdoctor-", "torchinductor")))
        for entry in islice(wanted, _LINKED_TEMP_ENTRIES):
            os.symlink(entry.path, os.path.join(folder.tmp, entry.name))


def _write_shims(folder: RunFolder, python: str, path: str) -> None:
    # A shell script may have replaced PYTHONPATH, and the probe starts from there.
    keep_probe = f'export PYTHONPATH={shlex.quote(folder.boot)}"${{PYTHONPATH:+:$PYTHONPATH}}"'
    keep_probe += f" {FOLDER_VARIABLE}={shlex.quote(folder.root)}"
    run_shim = "from ddpdoctor.probe.guard.commands import run_shim; run_shim()"
    interpreter = shlex.quote(python)
    bodies = {
        ".any": f'exec {interpreter} -c "{run_shim}" "$@"',
        "torchrun": f'exec {interpreter} -m torch.distributed.run "$@"',
        "srun": f'exec {interpreter} -c "{run_shim}" srun "$@"',
        **dict.fromkeys(("python", "python3"), f'exec {interpreter} "$@"'),
    }
    for name in GUARDED:
        # A shim for a program that is not there would change what the script detects.
        if shutil.which(name, path=path):
            bodies[name] = f'exec {interpreter} -c "{run_shim}" {name} "$@"'
    for name, body in bodies.items():
        shim = Path(folder.shims, name)
        shim.write_bytes(os.fsencode(f"#!/bin/sh\n{keep_probe}\n{body}\n"))
        shim.chmod(0o700)
