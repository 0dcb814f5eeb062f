"""A scratch layer over the whole file system, shared by all processes of the job.

New and changed files live under the layer's folder, at their absolute path. Deletions and renames
of real files are lines in a journal, so nothing real is touched and nothing large is copied.
"""

from __future__ import annotations

import errno
import json
import os
import posix
import stat
import threading
from posixpath import basename, dirname, join

from ..core import events

_COPY_LIMIT = 1 << 30
_MAX_LINKS = 40
_KERNEL_FOLDERS = ("/dev", "/proc", "/sys")


class Denied(PermissionError):
    """The guard cannot offer what the job asked for."""


def error(code: int, path: str) -> OSError:
    return OSError(code, os.strerror(code), path)


def is_within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip("/") + "/")


def mode_of(real: str | None) -> int:
    """The type and permissions of a real path, or 0."""
    try:
        return posix.lstat(real).st_mode if real else 0
    except OSError:
        return 0


class Layer:
    """Its methods take and return paths as the job sees them, except those named `real`."""

    def __init__(self, root: str, journal: str, writable: list[str], caches: list[str]) -> None:
        self._root = root
        self._writable, self._caches = writable, caches
        # What the job has really made in a download cache.
        self._added: set[str] = set()
        self._journal = posix.open(journal, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o600)
        self._read_up_to = 0
        # Where a path's original content is: elsewhere after a rename, None after a deletion.
        self._origins: dict[str, str | None] = {}
        self._touched_folders: set[str] = set()
        self._resolved_folders: dict[str, str] = {}
        self._new_lock()
        os.register_at_fork(after_in_child=self._new_lock)

    def _new_lock(self) -> None:
        self._lock = threading.RLock()

    def is_empty(self) -> bool:
        """Also takes in what other processes of the job have changed since the last look."""
        if posix.fstat(self._journal).st_size > self._read_up_to:
            self._catch_up()
        return not self._read_up_to

    def passes_through(self, path: str) -> bool:
        """Whether changes to this path are really made."""
        if any(is_within(path, folder) for folder in self._writable) or self._was_added(path):
            return True
        return not path.startswith("/dev/shm/") and _is_kernel_path(path)

    def admits(self, path: str) -> bool:
        """For a path that is about to be created: a new one in a download cache passes through."""
        if self.passes_through(path):
            return True
        if not any(is_within(path, cache) for cache in self._caches):
            return False
        is_new = self.locate(path) == path and not mode_of(path) and mode_of(dirname(path))
        if is_new:
            self._log("add", path)
        return bool(is_new)

    def _was_added(self, path: str) -> bool:
        while self._added and path != dirname(path):
            if path in self._added:
                return True
            path = dirname(path)
        return False

    def as_seen(self, real: str) -> str:
        return (real[len(self._root) :] or "/") if is_within(real, self._root) else real

    def resolve(self, path: str, follow: bool = True, depth: int = 0) -> str:
        """The absolute path with its symbolic links resolved, those in the layer included."""
        if depth > _MAX_LINKS:
            raise error(errno.ELOOP, path)
        path = self.as_seen(path if path.startswith("/") else join(posix.getcwd(), path))
        parent, name = dirname(path), basename(path)
        if parent == path:
            return "/"
        if parent not in self._resolved_folders:
            self._resolved_folders[parent] = self.resolve(parent, True, depth)
        folder = self._resolved_folders.get(parent, parent)
        if name in ("", ".", ".."):
            return dirname(folder) if name == ".." else folder
        path = join(folder, name)
        real = self.locate(path) if follow and not _is_kernel_path(path) else None
        if real and stat.S_ISLNK(mode_of(real)):
            return self.resolve(join(folder, posix.readlink(real)), True, depth + 1)
        return path

    def locate(self, path: str) -> str | None:
        """The real path to read; None where the job has deleted it."""
        origin = self._origin(path)
        if dirname(path) in self._touched_folders:
            mode = mode_of(self._root + path)
            if mode and not (stat.S_ISDIR(mode) and stat.S_ISDIR(mode_of(origin))):
                return self._root + path
        return origin

    def is_touched(self, folder: str) -> bool:
        return folder in self._touched_folders or self._origin(folder) != folder

    def names_in(self, folder: str) -> list[str]:
        self._require_folder(folder)
        names: list[str] = []
        for real in (self._origin(folder), self._root + folder):
            if real and stat.S_ISDIR(mode_of(real)):
                names += posix.listdir(real)
        names += [basename(path) for path in list(self._origins) if dirname(path) == folder]
        return [name for name in dict.fromkeys(names) if self.exists(join(folder, name))]

    def exists(self, path: str) -> bool:
        return bool(mode_of(self.locate(path)))

    def for_writing(self, path: str, keep_content: bool) -> str:
        """The real path at which the job may create or change this file."""
        real = self._copy_for_writing(path, keep_content)
        if not keep_content:
            events.file_overwritten.emit(path)
        return real

    def _copy_for_writing(self, path: str, keep_content: bool) -> str:
        self._require_folder(dirname(path))
        current, copy = self.locate(path), self._root + path
        mode = mode_of(current)
        if current and mode and not (stat.S_ISREG(mode) or stat.S_ISDIR(mode)):
            return current  # a pipe or device has no content to protect
        self._make_room(dirname(path))
        if stat.S_ISDIR(mode):
            self._make_room(path)
        elif current and mode and current != copy:
            _copy(current, copy, mode, keep_content)
        self._log("write", path)
        return copy

    def for_creating(self, path: str) -> str:
        if self.exists(path):
            raise error(errno.EEXIST, path)
        return self._copy_for_writing(path, keep_content=False)

    def make_folder(self, path: str, mode: int) -> None:
        posix.mkdir(self.for_creating(path), mode | stat.S_IRWXU)
        self._log("folder", path)

    def remove(self, path: str, folder: bool) -> None:
        mode = mode_of(self.locate(path))
        if not mode:
            raise error(errno.ENOENT, path)
        if folder and self.names_in(path):
            raise error(errno.ENOTEMPTY, path)
        if not folder and stat.S_ISDIR(mode):
            raise error(errno.EISDIR, path)
        if mode_of(self._root + path):
            (posix.rmdir if folder else posix.unlink)(self._root + path)
        self._log("delete", path)

    def rename(self, source: str, target: str) -> None:
        mode = mode_of(self.locate(source))
        if not mode:
            raise error(errno.ENOENT, source)
        if source == target:
            return
        if is_within(target, source):
            raise error(errno.EINVAL, target)
        self._require_folder(dirname(target))
        target_mode = mode_of(self.locate(target))
        if target_mode and stat.S_ISDIR(mode) != stat.S_ISDIR(target_mode):
            raise error(errno.ENOTDIR if stat.S_ISDIR(mode) else errno.EISDIR, target)
        if stat.S_ISDIR(target_mode) and self.names_in(target):
            raise error(errno.ENOTEMPTY, target)
        self._make_room(dirname(target))
        if mode_of(self._root + source):
            posix.rename(self._root + source, self._root + target)
        elif mode_of(self._root + target):
            self.remove(target, stat.S_ISDIR(mode))
        self._log("move", target, source)
        events.file_renamed.emit(target)

    def _origin(self, path: str) -> str | None:
        ancestor = path
        while self._origins and ancestor != "/":
            if ancestor in self._origins:
                origin = self._origins[ancestor]
                return origin and origin + path[len(ancestor) :]
            ancestor = dirname(ancestor)
        return path

    def _require_folder(self, path: str) -> None:
        mode = mode_of(self.locate(path))
        if not stat.S_ISDIR(mode):
            raise error(errno.ENOTDIR if mode else errno.ENOENT, path)

    def _make_room(self, folder: str) -> None:
        if not mode_of(self._root + folder):
            self._make_room(dirname(folder))
            try:
                posix.mkdir(self._root + folder)
            except FileExistsError:
                return

    def _log(self, *entry: str) -> None:
        posix.write(self._journal, json.dumps(entry).encode() + b"\n")
        self._catch_up()

    def _catch_up(self) -> None:
        with self._lock:
            size = posix.fstat(self._journal).st_size
            data = posix.pread(self._journal, size - self._read_up_to, self._read_up_to)
            data = data[: data.rfind(b"\n") + 1]
            for line in data.splitlines():
                self._apply(*json.loads(line))
            self._read_up_to += len(data)
            self._resolved_folders = {}

    def _apply(self, action: str, path: str, source: str = "") -> None:
        if action == "add":
            self._added.add(path)
            return
        self._touch(path if action == "folder" else dirname(path))
        if action == "delete":
            self._origins[path] = None
        elif action == "move":
            self._touch(dirname(source))
            origin = self._origin(source)
            kept = {}
            for key, value in self._origins.items():
                if is_within(key, source):
                    kept[path + key[len(source) :]] = value
                elif not is_within(key, path):
                    kept[key] = value
            self._origins = {**kept, path: origin, source: None}
            for folder in list(self._touched_folders):
                if is_within(folder, source):
                    self._touched_folders.add(path + folder[len(source) :])

    def _touch(self, folder: str) -> None:
        while folder not in self._touched_folders:
            self._touched_folders.add(folder)
            folder = dirname(folder)


def is_too_large_to_copy(real: str | None) -> bool:
    return bool(real and stat.S_ISREG(mode_of(real)) and posix.stat(real).st_size > _COPY_LIMIT)


def _is_kernel_path(path: str) -> bool:
    return path.startswith(_KERNEL_FOLDERS) and any(is_within(path, f) for f in _KERNEL_FOLDERS)


def _copy(original: str, copy: str, mode: int, keep_content: bool) -> None:
    if keep_content and is_too_large_to_copy(original):
        raise Denied(errno.EACCES, "too large to copy to ddpdoctor's scratch layer", original)
    draft = f"{copy}.{os.getpid()}.{threading.get_ident()}"
    target = posix.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, stat.S_IMODE(mode))
    try:
        if keep_content:
            source = posix.open(original, os.O_RDONLY)
            try:
                while block := posix.read(source, 1 << 20):
                    posix.write(target, block)
            finally:
                posix.close(source)
        posix.link(draft, copy)
    except FileExistsError:
        pass  # another process copied it first, and may have written to it since
    finally:
        posix.close(target)
        posix.unlink(draft)
