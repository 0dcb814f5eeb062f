"""Note which rank writes which file, and which checkpoints are read."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Callable
from typing import Any

from ...evidence.rehearsal import FileUse
from ...protocol.installed import within_packages
from ..core import events, frames, patching
from ..core.patching import wrap
from ..core.process import process
from ..core.progress import progress
from ..core.registry import Registry
from ..guard import files
from ..introspect import descriptors
from .counters import counters

# The extensions of files that hold a model, whatever their names.
EXTENSIONS: Registry[str] = Registry(".ckpt")
_LIKELY_CHECKPOINT = re.compile(r"\.pkl$|(model|checkpoint|ckpt)[^/]*\.bin$")
_LOCK = re.compile(r"[./_-]lock$")
_MAX_RECORDS = 2000
_noted: set[tuple[str, bool, int, int]] = set()
_locked: set[int] = set()
# Files other than checkpoints that the job wrote, and read after a loop had been cut short.
_logs_read: set[str] = set()
# The files of a framework's code for saving and loading.
SERIALIZERS: Registry[str] = Registry()


def _is_named_as_checkpoint(path: str) -> bool:
    return path.endswith(tuple(EXTENSIONS)) or bool(_LIKELY_CHECKPOINT.search(path))


def _note(path: str, is_write: bool, is_rename: bool = False) -> None:
    key = (path, is_write, counters.collectives, counters.work if is_write else 0)
    if key in _noted or len(_noted) > _MAX_RECORDS or process.is_loading_in_this_thread():
        return
    _noted.add(key)
    stack = frames.stack()
    by_framework = any(frame.file.endswith(tuple(SERIALIZERS)) for frame in stack)
    is_checkpoint = by_framework or _is_named_as_checkpoint(path)
    is_incidental = _LOCK.search(path) or (stack and not stack[-1].user and _is_cached(path))
    if is_checkpoint or (is_write and not is_incidental and not is_rename):
        use = FileUse(path, is_write, is_checkpoint, counters.collectives, frames.caller())
        use.is_atomic = is_rename or any(map(descriptors.is_locked, _locked))
        use.is_in_background = process.is_in_background()
        process.emit(use)
    if is_checkpoint and is_write:
        events.checkpoint_written.emit(path)


def _is_cached(path: str) -> bool:
    """Libraries keep such files for themselves, such as a list of fonts."""
    homes = [os.path.expanduser("~/."), *map(os.environ.get, ("XDG_CACHE_HOME", "XDG_CONFIG_HOME"))]
    is_temporary = files.view().is_new_in(files.resolved(os.environ.get("TMPDIR") or "/tmp"), path)
    is_installed = bool(within_packages(path))
    return is_temporary or is_installed or path.startswith(tuple(filter(None, homes)))


def _on_lock(real: Callable[..., Any], file: Any, /, *args: Any) -> Any:
    result = real(file, *args)
    _locked.add(file if isinstance(file, int) else file.fileno())
    return result


def _on_read(name: str) -> None:
    """Only files that the rehearsal has written, or that do not exist yet, are of interest."""
    if not counters.depth and files.is_data(name):
        with contextlib.suppress(OSError):
            path = files.resolved(name)
            exists = files.view().exists(path)
            if files.view().locate(path) != path or not exists:
                _note(path, is_write=False)
                is_log = exists and not _is_named_as_checkpoint(path)
                if is_log and progress.cut_short and counters.is_job():
                    _logs_read.add(path)


def has_read_own_log() -> bool:
    return bool(_logs_read)


def install() -> None:
    events.file_overwritten.add(lambda path: _note(path, is_write=True))
    events.file_named.add(lambda target: _note(target, is_write=True, is_rename=True))
    events.file_read.add(_on_read)
    patching.install(wrap("fcntl", "flock", _on_lock), wrap("fcntl", "lockf", _on_lock))
