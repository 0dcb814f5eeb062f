"""Make the job's changes in the scratch layer, or really where that is allowed.

Each method raises what the kernel would have, had the job acted on the real files.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import shutil
import stat
import tempfile
from collections.abc import Iterator

from ...protocol.guard import LARGEST_COPY
from ...protocol.journal import Action
from ...protocol.plan import Plan, RunFolder
from ...protocol.view import View, error, is_within, mode_of, parent_of

SHARED_MEMORY = "/dev/shm/"
_ALL_COPIES = 4 << 30
_ALWAYS_COPIED = 64 << 10


class TooLarge(Exception):
    """The file would have to be copied into the layer."""


class Layer:
    def __init__(self, folder: RunFolder, plan: Plan) -> None:
        self.view, self._scratch = View(folder), folder.root
        self._writable, self._caches = plan.writable, tuple(plan.caches)
        self._open_caches: tuple[str, ...] = ()
        self._copied = 0
        with tempfile.NamedTemporaryFile(dir=folder.notes) as trial:
            os.chmod(trial.name, 0)
            self._overrides_permissions = _may_write(trial.name)  # as root usually does

    @contextlib.contextmanager
    def locked(self, is_python: bool) -> Iterator[None]:
        """Against other tracers of the same job.

        Only Python adds to a cache. Its libraries download to a draft, whereas a shell's
        redirection leaves half a file, or an empty one if its command is refused.
        """
        self._open_caches = self._caches if is_python else ()
        fcntl.lockf(self.view.journal.descriptor, fcntl.LOCK_EX)
        try:
            self.view.refresh()
            self.view.forget_folders()  # a write must not go by links that may have changed
            yield
        finally:
            fcntl.lockf(self.view.journal.descriptor, fcntl.LOCK_UN)

    def log(self, action: Action, *fields: object) -> None:
        self.view.journal.append(action, *fields)
        self.view.refresh()

    def mode(self, path: str) -> int:
        return mode_of(self.view.locate(path))

    def is_real(self, path: str) -> bool:
        """Whether changes to this path are really made. If so, the caller makes one."""
        if self.view.locate(path) != path:
            return False
        if is_within(path, self._scratch) or self.view.was_added(path):
            return True
        allowed = next((folder for folder in self._writable if is_within(path, folder)), None)
        if allowed and allowed not in self.view.written:
            self.log("write", allowed)
        return bool(allowed)

    def entries(self, folder: str) -> dict[str, tuple[int, int]]:
        """The inode number and the type of each name in a folder."""
        with os.scandir(self.view.locate(folder)) as listing:
            found = {entry.name: (entry.inode(), _type_of(entry)) for entry in listing}
        node = self.view.node(folder)
        for name in node.children if node else ():
            found.pop(name, None)
            with contextlib.suppress(FileNotFoundError):
                status = os.lstat(self.view.locate(os.path.join(folder, name)) or "")
                found[name] = (status.st_ino, stat.S_IFMT(status.st_mode))
        if folder == parent_of(self._scratch):
            found.pop(os.path.basename(self._scratch), None)  # or `rm -r /tmp/*` would end the run
        return found

    def is_listed_as_it_is(self, folder: str) -> bool:
        node = self.view.node(folder)
        return not (node and node.children) and folder != parent_of(self._scratch)

    def create(self, path: str) -> str:
        """The real path at which the kernel is to make a new file, folder or link."""
        if self.mode(path):
            raise error(errno.EEXIST)
        return self.place_for(path)

    def place_for(self, path: str) -> str:
        """Like `create`, for a file that may be there by now.

        The kernel may still be making it for another process, whose call was let through.
        """
        if self._admits(path):
            return path
        self._prepare_folder(parent_of(path))
        if self.view.locate(path) != self.view.layer + path:
            self.log("own", path)
        return self.view.layer + path

    def restores(self, path: str) -> bool:
        """A job may delete a folder that it is allowed to write, and make it again."""
        is_hidden = path in self._writable and self.view.locate(path) is None
        if not is_hidden or self.view.locate(parent_of(path)) != parent_of(path):
            return False
        if not os.listdir(path):
            self.log("restore", path)
        return self.view.exists(path)

    def own(self, path: str, keep_content: bool = True) -> str:
        """The real path at which the job may change a file or link that exists."""
        real, copy = self.view.locate(path) or "", self.view.layer + path
        if real == copy or self.is_real(path):
            return real
        status = os.lstat(real)
        size = status.st_size if keep_content else 0
        if size > _ALWAYS_COPIED and not self._has_room_for(size):
            raise TooLarge
        self._make_twin(parent_of(path))
        if keep_content:
            shutil.copy2(real, copy, follow_symlinks=False)
        else:
            os.close(os.open(copy, os.O_CREAT | os.O_WRONLY, 0o600))
            shutil.copymode(real, copy)
        _give_owner(copy, status)
        self._copied += size
        for name in set(self.view.names_of(real)) - {path}:
            self._make_twin(parent_of(name))
            os.link(copy, self.view.layer + name, follow_symlinks=False)
            self.log("own", name)
        self.log("own", path)
        return copy

    def decoy(self, path: str) -> str:
        """An empty file of the same length, for writes that are to be dropped."""
        status = os.stat(self.view.locate(path) or "")
        decoy = f"{self._scratch}/decoy-{status.st_dev}-{status.st_ino}"
        with contextlib.suppress(FileExistsError), open(decoy, "xb") as file:
            file.truncate(status.st_size)
        return decoy

    def twin(self, folder: str) -> str:
        """The real path that holds a folder's times and owner, for the job to change."""
        if self.is_real(folder):
            return folder
        self._make_twin(folder)
        if self.view.locate(folder) != self.view.layer + folder:
            self.log("touch", folder)
        return self.view.layer + folder

    def require_writable(self, path: str) -> None:
        """A real folder's permissions do not count, nor who owns a file.

        The job may be examined by another user than will run it, or on a read-only mount.
        """
        node, real = self.view.node(path), self.view.locate(path) or ""
        changed_mode = node.mode if node else None
        mode = changed_mode or mode_of(real)
        is_binding = changed_mode or stat.S_ISREG(mode) or real == self.view.layer + path
        if is_binding and not mode & stat.S_IWUSR and not self._overrides_permissions:
            raise error(errno.EACCES)
        if not changed_mode and not _may_write(real) and real not in self.view.unwritable:
            self.log("unwritable", real)

    def remove(self, path: str, is_folder: bool) -> None:
        mode = self.mode(path)
        if not mode:
            raise error(errno.ENOENT)
        if self._is_wholly_real(path):
            (os.rmdir if is_folder else os.unlink)(path)
            return self._forget(path, mode)
        self.require_writable(parent_of(path))
        if stat.S_ISDIR(mode) != is_folder:
            raise error(errno.ENOTDIR if is_folder else errno.EISDIR)
        if is_folder and self.entries(path):
            raise error(errno.ENOTEMPTY)
        self._prepare_folder(parent_of(path))
        self._discard_copy(path)
        if self.view.node(path) or self.view.locate(path) != self.view.layer + path:
            self.log("hide", path)
        return None

    def rename(self, source: str, target: str) -> None:
        if not self._check_rename(source, target):
            return
        if self._is_wholly_real(source) and self._admits(target):
            os.rename(source, target)
            self._forget(source, self.mode(target))
        elif self.is_real(target) and target not in self._writable:
            self._copy_out(source, target)
        elif self._is_wholly_real(source) and self.view.was_added(source):
            self._take_in(source, target)
        else:
            self._move(source, target)

    def link(self, source: str, target: str) -> None:
        if self.mode(target):
            raise error(errno.EEXIST)
        if stat.S_ISDIR(self.mode(source)):
            raise error(errno.EPERM)
        real = self.view.locate(source) or ""
        if self.is_real(source) and self._admits(target):
            os.link(source, target, follow_symlinks=False)
        elif self.is_real(target):
            shutil.copy2(real, target, follow_symlinks=False)
        elif self.is_real(source):
            shutil.copy2(real, self.create(target), follow_symlinks=False)
        elif real == self.view.layer + source:
            os.link(real, self.create(target), follow_symlinks=False)
        else:
            # A true link would let a later write reach the real file.
            self._prepare_folder(parent_of(target))
            self.log("link", target, source)

    def clear_up(self) -> None:
        """Remove the job's shared memory, and its links in a cache to files that were diverted."""
        self.view.refresh()
        for path in self.view.added:
            with contextlib.suppress(OSError):
                if path.startswith(SHARED_MEMORY):
                    (shutil.rmtree if stat.S_ISDIR(mode_of(path)) else os.unlink)(path)
                    continue
                inside = [f"{top}/{name}" for top, _, names in os.walk(path) for name in names]
                for entry in (path, *inside):
                    if os.path.islink(entry) and not os.path.exists(entry):
                        os.unlink(entry)

    def _admits(self, path: str) -> bool:
        """Like `is_real`, for a path that is about to be made: a cache takes new ones."""
        if self.is_real(path):
            return True
        folder = parent_of(path)
        is_new = self.view.locate(path) == path and not mode_of(path)
        is_in_a_cache = path.startswith(self._open_caches) or f"{folder}/" == SHARED_MEMORY
        if not (is_new and is_in_a_cache and _may_write(folder)):
            return False
        self.log("add", path)
        return True

    def _is_wholly_real(self, path: str) -> bool:
        """The allowed folder itself is an entry of a protected one."""
        return path not in self._writable and self.is_real(path) and not self.view.node(path)

    def _forget(self, path: str, mode: int) -> None:
        if path in self.view.added or not stat.S_ISREG(mode):
            self.log("forget", path)

    def _check_rename(self, source: str, target: str) -> bool:
        """Whether there is anything to do."""
        mode, other = self.mode(source), self.mode(target)
        if not mode:
            raise error(errno.ENOENT)
        statuses = (os.lstat(self.view.locate(path) or "") for path in (source, target))
        if other and os.path.samestat(*statuses):
            return False
        if is_within(target, source):
            raise error(errno.EINVAL)
        if is_within(source, target):
            raise error(errno.ENOTEMPTY)
        self.require_writable(parent_of(source))
        self.require_writable(parent_of(target))
        if other and stat.S_ISDIR(mode) != stat.S_ISDIR(other):
            raise error(errno.ENOTDIR if stat.S_ISDIR(mode) else errno.EISDIR)
        if stat.S_ISDIR(other) and self.entries(target):
            raise error(errno.ENOTEMPTY)
        return True

    def _move(self, source: str, target: str) -> None:
        view = self.view
        self._prepare_folder(parent_of(source))
        self._prepare_folder(parent_of(target))
        if mode_of(view.layer + source):
            os.rename(view.layer + source, view.layer + target)
        else:
            self._discard_copy(target)
        if any(view.node(p) or view.locate(p) != view.layer + p for p in (source, target)):
            self.log("move", target, source)

    def _take_in(self, source: str, target: str) -> None:
        """Move what the job has really made, as in /dev/shm, to a protected place."""
        self._prepare_folder(parent_of(target))
        self._discard_copy(target)
        shutil.move(source, self.view.layer + target)
        self.log("own", target)
        self.log("forget", source)

    def _copy_out(self, source: str, target: str) -> None:
        """Move from a protected place to one that is really written."""
        is_folder = stat.S_ISDIR(self.mode(source))
        if is_folder:
            os.makedirs(target, exist_ok=True)
            for name in self.entries(source):
                self._copy_out(f"{source}/{name}", f"{target}/{name}")
        else:
            if mode_of(target):
                os.unlink(target)  # if it is a link, the copy would go through it
            shutil.copy2(self.view.locate(source) or "", target, follow_symlinks=False)
        self.remove(source, is_folder)

    def _discard_copy(self, path: str) -> None:
        if mode := mode_of(self.view.layer + path):
            (os.rmdir if stat.S_ISDIR(mode) else os.unlink)(self.view.layer + path)

    def _prepare_folder(self, folder: str) -> None:
        """For a change of its entries, which Python's importer tells by the folder's time."""
        self.require_writable(folder)
        self._make_twin(folder)
        os.utime(self.view.layer + folder)

    def _make_twin(self, folder: str) -> None:
        twin = self.view.layer + folder
        if not mode_of(twin):
            self._make_twin(parent_of(folder))
            status = os.lstat(self.view.locate(folder) or "")
            os.mkdir(twin, 0o700)
            os.utime(twin, ns=(status.st_atime_ns, status.st_mtime_ns))
            _give_owner(twin, status)

    def _has_room_for(self, size: int) -> bool:
        is_modest = size <= LARGEST_COPY and self._copied + size <= _ALL_COPIES
        return is_modest and size < shutil.disk_usage(self._scratch).free / 2


def _may_write(real: str) -> bool:
    return os.access(real, os.W_OK, effective_ids=True)


def _give_owner(copy: str, status: os.stat_result) -> None:
    with contextlib.suppress(OSError):  # only root may
        os.lchown(copy, status.st_uid, status.st_gid)


def _type_of(entry: os.DirEntry[str]) -> int:
    """0 for the rare kinds, which tells a program to look for itself."""
    if entry.is_symlink():
        return stat.S_IFLNK
    return stat.S_IFDIR if entry.is_dir() else stat.S_IFREG if entry.is_file() else 0
