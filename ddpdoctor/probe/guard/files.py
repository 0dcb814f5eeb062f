"""Tell the probe which files Python opens, and spare the reads that need no diverting their trap.

Nothing here protects a file: the guard does that from outside, whichever way a file is opened.
"""

from __future__ import annotations

import builtins
import contextlib
import errno
import functools
import io
import os
import posix
import re
import stat
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from ...protocol.guard import UNTRAPPED
from ...protocol.view import View, is_within
from ..core import events
from ..core.patching import Call
from ..core.process import process
from ..introspect import descriptors

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_OF_THE_SYSTEM = re.compile(
    r"/(proc|sys|etc|usr/lib|usr/share/(locale|zoneinfo)|lib|lib64|dev(?!/shm/))(/|$)"
    r"|/dev/shm/sem\."
)
_CODE = re.compile(r"/(site|dist)-packages(/|$)|/lib/python\d|\.(pyc?|so[.\d]*)$")
_PATHS = (str, bytes, os.PathLike)
_real_open = io.open


class _Follower:
    """This process's view of the files, which its threads take turns to bring up to date."""

    def __init__(self) -> None:
        self._view = View(process.folder)
        self._new_lock()
        # Or each worker of a process that only forks would read the whole journal.
        os.register_at_fork(before=self.current, after_in_child=self._after_fork)

    def _new_lock(self) -> None:
        self._lock, self._is_reading = threading.RLock(), False

    def _after_fork(self) -> None:
        if self._is_reading:  # in a thread that the child does not have
            self._view = View(process.folder)
        self._new_lock()

    def current(self) -> View:
        if self._is_reading or self._view.journal.has_news():
            with self._lock, self._reading() as is_outermost:
                if is_outermost:  # and not a signal's handler, in the middle of it
                    self._view.refresh()
        return self._view

    @contextlib.contextmanager
    def _reading(self) -> Iterator[bool]:
        before, self._is_reading = self._is_reading, True
        try:
            yield not before
        finally:
            self._is_reading = before


_follower = functools.cache(_Follower)


def view() -> View:
    return _follower().current()


def _absolute(seen: View, path: Any) -> str:
    name = path if type(path) is str else os.fsdecode(path)
    if name.startswith("/"):
        return name
    folder = posix.readlink("/proc/self/cwd", dir_fd=UNTRAPPED)
    return f"{seen.seen_of(folder)}/{name}"


def resolved(path: Any) -> str:
    """Absolute and without symbolic links, as far as its folders exist."""
    try:
        return view().resolve(_absolute(view(), path), True, os.getpid())[0]
    except OSError:
        return os.path.abspath(os.fsdecode(path))


def is_unchanged(path: Any) -> bool:
    found = resolved(path)
    return view().locate(found) == found


def if_untouched(folder: str) -> str:
    """Its real path, if that has just the entries that the job sees; else nothing."""
    seen = view()
    found, is_plain = seen.resolve(_absolute(seen, folder), True, os.getpid())
    return found if is_plain and seen.node(found) is None else ""


def is_protected(path: str) -> bool:
    """Whether a change to this resolved path would be diverted."""
    plan = process.plan
    if path.startswith(("/dev/", "/proc/", "/sys/", *plan.caches)):
        return False
    return not any(is_within(path, folder) for folder in (process.folder.root, *plan.writable))


def is_data(path: str) -> bool:
    """False for the code and system files that loading a sample opens along the way."""
    is_ours = path.startswith(process.folder.notes)
    return not (
        _OF_THE_SYSTEM.match(path)
        or _CODE.search(path)
        or is_ours
        or descriptors.is_tensor_file(path)
    )


def natively_opened(pid: int) -> list[str]:
    """What the guard has seen it open, if that process asked to be watched."""
    try:
        with _real_open(process.folder.opened(pid), "rb") as watched:
            return os.fsdecode(watched.read()).split("\0")[:-1]
    except FileNotFoundError:
        return []


def note_read(path: Any) -> None:
    if isinstance(path, _PATHS):
        events.file_read.emit(path if type(path) is str else os.fsdecode(path))


def note_overwrite(path: Any) -> None:
    if isinstance(path, _PATHS) and is_protected(found := resolved(path)):
        events.file_overwritten.emit(found)


def _untrapped(path: Any, follow: bool) -> str:
    """Where the content is. It raises whenever the guard itself had better be asked."""
    seen = view()
    name = _absolute(seen, path)
    folder, _, last = name.rpartition("/")
    if folder in seen.untouched_folders and not follow and last.strip("."):
        return name
    found, is_plain = seen.resolve(name, follow, os.getpid())
    seen.note_if_untouched(folder)
    # Its own name, where that will do: someone else may have changed a link on the way.
    real, node = name if is_plain else seen.locate(found), seen.node(found)
    if not path or real is None or (node and node.is_touched) or found.startswith("/proc/"):
        raise OSError
    return real


def open_untrapped(path: Any, flags: int, mode: int = 0) -> int:
    """Most files are no links, and the kernel tells that at no cost."""
    try:
        return posix.open(_untrapped(path, False), flags | os.O_NOFOLLOW, mode, dir_fd=UNTRAPPED)
    except OSError as error:
        if flags & os.O_NOFOLLOW or error.errno not in (errno.ELOOP, errno.ENOTDIR):
            raise
    return posix.open(_untrapped(path, True), flags, mode, dir_fd=UNTRAPPED)


def _os_open(path: Any, flags: int, mode: int = 0o777, *, dir_fd: int | None = None) -> int:
    if not flags & os.O_WRONLY:
        note_read(path)
    if not flags & (_WRITING | os.O_PATH) and dir_fd is None and isinstance(path, _PATHS):
        try:
            return open_untrapped(path, flags, mode)
        except (OSError, ValueError):
            pass
    descriptor = posix.open(path, flags, mode, dir_fd=dir_fd)
    if flags & os.O_TRUNC and not flags & os.O_EXCL and dir_fd is None:
        note_overwrite(path)
    return descriptor


_opener = functools.partial(_os_open, mode=0o666)


def _open(file: Any, *args: Any, **kwargs: Any) -> Any:
    if len(args) < 7 and kwargs.get("opener") is None and not isinstance(file, int):
        kwargs["opener"] = _opener
    return _real_open(file, *args, **kwargs)


def status_of(follows: bool, path: Any, **kwargs: Any) -> os.stat_result:
    if not kwargs and isinstance(path, _PATHS):
        try:
            status = posix.lstat(_untrapped(path, False), dir_fd=UNTRAPPED)
            if follows and stat.S_ISLNK(status.st_mode):
                return posix.stat(_untrapped(path, True), dir_fd=UNTRAPPED)
            return status
        except FileNotFoundError as missing:
            if missing.filename is None:  # it is the view's doing, as in a deleted folder
                return (posix.stat if follows else posix.lstat)(path)
            missing.filename = os.fspath(path)
            raise
        except (OSError, ValueError):
            pass
    return (posix.stat if follows else posix.lstat)(path, **kwargs)


def _give_name(real: Call, src: Any, dst: Any, **kwargs: Any) -> None:
    real(src, dst, **kwargs)
    if kwargs.get("dst_dir_fd") is None and is_protected(target := resolved(dst)):
        events.file_named.emit(target)


class _Builtin:
    """Stands in for a built-in function: it pickles by name, and does not bind as a method."""

    def __init__(self, module: str, name: str, original: Any, call: Callable[..., Any]) -> None:
        functools.update_wrapper(self, original)
        self.__module__, self._name, self._call = module, name, call

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return self._call(*args, **kwargs)
        except FileNotFoundError:
            is_named = args and isinstance(args[0], (str, os.PathLike))
            if not is_named or not events.file_missing.ask(os.fsdecode(args[0])):
                raise
        return self._call(*args, **kwargs)

    def __reduce__(self) -> str:
        return self._name


def install() -> None:
    replacements: dict[str, Callable[..., Any]] = {
        "open": _os_open,
        "stat": functools.partial(status_of, True),
        "lstat": functools.partial(status_of, False),
        **dict.fromkeys(("rename", "replace"), functools.partial(_give_name, posix.replace)),
        "link": functools.partial(_give_name, posix.link),
        **{name: getattr(posix, name) for name in ("unlink", "remove", "listdir", "scandir")},
    }
    swaps = {id(_real_open): _Builtin("io", "open", _real_open, _open)}
    for name, call in replacements.items():
        original = getattr(os, name)
        swaps[id(original)] = replacement = _Builtin("os", name, original, call)
        for group in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
            if original in group:
                group.add(replacement)
    # Modules that are already loaded may have bound the originals under other names.
    holders: list[Any] = [
        module
        for name, module in sys.modules.items()
        if name not in ("posix", "_io") and not name.startswith(("ddpdoctor.", "_frozen"))
    ]
    holders += [builtins, getattr(sys.modules.get("pathlib"), "_NormalAccessor", None)]
    for holder in holders:
        for name, value in list(getattr(holder, "__dict__", {}).items()):
            if id(value) in swaps:
                setattr(holder, name, swaps[id(value)])
