"""Note which rank writes which file, and which checkpoints are read."""

from __future__ import annotations

import contextlib
import fcntl
import os
import re
from collections.abc import Callable
from typing import Any

from ...evidence.rehearsal import FileUse
from .. import descriptors, frames, state
from ..guard import files
from ..hooks import wrap
from . import clock

_CHECKPOINT = re.compile(
    r"\.(pth?|ckpt|safetensors|distcp|pth\.tar|pdparams|pkl)$|(model|checkpoint|ckpt)[^/]*\.bin$"
)
_LOCK = re.compile(r"[./_-]lock$")
_MAX_RECORDS = 2000
_noted: set[tuple[str, bool, int]] = set()
_locked: set[int] = set()
# Whether the job has read a file that it wrote, other than a checkpoint.
has_read_own_log = False


def _note(path: str, is_write: bool, is_rename: bool = False) -> None:
    key = (path, is_write, clock.collectives)
    if key in _noted or len(_noted) > _MAX_RECORDS or state.is_loading_in_this_thread():
        return
    _noted.add(key)
    stack = frames.stack()
    by_torch = any(frame.file.endswith("torch/serialization.py") for frame in stack)
    is_checkpoint = by_torch or bool(_CHECKPOINT.search(path))
    is_incidental = _LOCK.search(path) or (stack and not stack[-1].user and _is_cached(path))
    if is_checkpoint or (is_write and not is_incidental and not is_rename):
        use = FileUse(path, is_write, is_checkpoint, clock.collectives, frames.caller())
        use.is_atomic = is_rename or any(map(descriptors.is_locked, _locked))
        state.emit(use)


def _is_cached(path: str) -> bool:
    """Libraries keep such files for themselves, as matplotlib does its list of fonts."""
    homes = [os.path.expanduser("~/."), *map(os.environ.get, ("XDG_CACHE_HOME", "XDG_CONFIG_HOME"))]
    return "-packages/" in path or path.startswith(tuple(filter(None, homes)))


def _on_lock(real: Callable[..., Any], file: Any, /, *args: Any) -> Any:
    result = real(file, *args)
    _locked.add(file if isinstance(file, int) else file.fileno())
    return result


def _on_read(name: str) -> None:
    """Only what the rehearsal itself wrote is of interest, or is about to write."""
    global has_read_own_log
    if not clock.depth and files.is_data(name):
        with contextlib.suppress(OSError):
            path = files.resolved(name)
            exists = files.layer.exists(path)
            if files.layer.locate(path) != path or not exists:
                _note(path, is_write=False)
                is_log = exists and not _CHECKPOINT.search(path)
                has_read_own_log |= is_log and state.cut_short and clock.is_job()


def install() -> None:
    files.layer.on_overwrite = lambda path: _note(path, is_write=True)
    files.layer.on_rename = lambda target: _note(target, is_write=True, is_rename=True)
    files.on_any_read = _on_read
    for name in ("flock", "lockf"):
        wrap(fcntl, name, _on_lock)
