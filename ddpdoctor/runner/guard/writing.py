"""Calls that change files: they are sent to the layer."""

from __future__ import annotations

import errno
import functools
import mmap
import os
import stat
import time
from collections.abc import Callable

from ...protocol.guard import too_large
from ...protocol.view import error, mode_of
from .calls import CURRENT_FOLDER, Call, Operand, Outcome, Place, Rewrite, c_string
from .denials import Denials
from .layer import Layer, TooLarge
from .seccomp import EMPTY_PATH, WRITING

# Each with the position of its flags.
OPENING = {"open": (Operand(0), 1), "openat": (Operand(1, 0), 2), "creat": (Operand(0), None)}
_CREATING = {
    **dict.fromkeys(("mkdir", "mknod"), Operand(0)),
    **dict.fromkeys(("mkdirat", "mknodat"), Operand(1, 0)),
    "symlink": Operand(1),
    "symlinkat": Operand(2, 1),
}
_REMOVING = {"unlink": Operand(0), "rmdir": Operand(0), "unlinkat": Operand(1, 0)}
_ALTERING = {
    **dict.fromkeys(("chmod", "chown", "utime", "utimes", "setxattr", "removexattr"), Operand(0)),
    **dict.fromkeys(("lchown", "lsetxattr", "lremovexattr"), Operand(0, follows=False)),
    **dict.fromkeys(("fchmodat", "futimesat"), Operand(1, 0)),
    **dict.fromkeys(("fchmodat2", "utimensat"), Operand(1, 0, flags=3)),
    "fchownat": Operand(1, 0, flags=4),
}
# A descriptor that is open for reading is enough for these. Each has a form that takes a path.
_ALTERING_OPEN = {
    "fchmod": "fchmodat",
    "fchown": "fchownat",
    "fsetxattr": "setxattr",
    "fremovexattr": "removexattr",
}
_REMOVE_FOLDER, _FOLLOW_LINK, _NO_REPLACE, _NO_RESERVE = 0x200, 0x400, 1, 0x4000


class Writes:
    def __init__(self, layer: Layer, denials: Denials) -> None:
        self._layer, self._view, self._denials = layer, layer.view, denials
        self.handlers: dict[str, Callable[[Call], Outcome]] = {
            **dict.fromkeys(_CREATING, self._create),
            **dict.fromkeys(_REMOVING, self._remove),
            **dict.fromkeys(("rename", "renameat", "renameat2"), self._rename),
            **dict.fromkeys(("link", "linkat"), self._link),
            **dict.fromkeys((*_ALTERING, *_ALTERING_OPEN), self._alter),
            "truncate": self._truncate,
        }

    def open(self, call: Call, flags: int) -> Outcome:
        operand, flags_at = OPENING[call.name]
        is_exclusive = flags & os.O_CREAT and flags & os.O_EXCL
        place = operand.place(call, self._view, not (flags & os.O_NOFOLLOW or is_exclusive))
        path, mode = place.path, self._layer.mode(place.path)
        if flags & os.O_TMPFILE == os.O_TMPFILE and stat.S_ISDIR(mode):
            self._layer.require_writable(path)
            return operand.redirect(place, self._layer.twin(path))
        if flags & os.O_CREAT and place.spelling.endswith("/"):
            raise error(errno.EISDIR)
        if is_exclusive:
            return operand.redirect(place, self._layer.create(path))
        if flags & os.O_CREAT and not mode:
            return operand.redirect(place, self._layer.place_for(path))
        if not stat.S_ISREG(mode) or not flags & WRITING & ~os.O_CREAT:
            # A pipe or a device has no content to protect, and the kernel refuses the rest.
            return operand.redirect(place, self._view.locate(path))
        if place.spelling.endswith("/"):
            raise error(errno.ENOTDIR)
        if path.startswith("/proc/") and path.split("/")[2].isdigit():
            return None
        if path.startswith(("/proc/", "/sys/")):
            return operand.redirect(place, os.devnull)  # settings of the whole machine
        self._layer.require_writable(path)
        try:
            return operand.redirect(place, self._layer.own(path, not flags & os.O_TRUNC))
        except TooLarge:
            if flags_at is None or not flags & os.O_RDWR:
                return operand.redirect(place, self._layer.decoy(path))
        # Libraries open data for writing by default, and then only read it.
        real = self._view.locate(path) or ""
        if real not in self._view.read_only:
            self._layer.log("read-only", real)
        return Rewrite({operand.path: c_string(real), flags_at: flags & ~WRITING})

    def use_read_only(self, call: Call) -> Outcome:
        """A writable mapping of such a file becomes a private one; a write fails by itself."""
        descriptor = call.integer(4 if call.name == "mmap" else 0)
        if not self._view.read_only or descriptor < 0:
            return None
        real = call.handle(descriptor)
        if real not in self._view.read_only:
            return None
        if call.name == "mmap":
            return Rewrite({3: call.integer(3) & ~mmap.MAP_SHARED | mmap.MAP_PRIVATE | _NO_RESERVE})
        if call.name == "fcntl":
            return 0  # a lock for writing, which the kernel gives only to a writer
        if call.name == "ftruncate" and call.arguments[1] >= os.path.getsize(real):
            return 0  # as before a mapping
        self._denials.add(call.process, too_large(real))
        return None

    def _create(self, call: Call) -> Outcome:
        operand = _CREATING[call.name]
        place = operand.place(call, self._view, follow=False)
        is_folder = call.name.startswith("mkdir")
        if is_folder and self._layer.restores(place.path):
            return 0
        real = self._layer.create(place.path)
        if is_folder:
            self._layer.log("folder", place.path, time.monotonic())
        return operand.redirect(place, real)

    def _entry(self, call: Call, operand: Operand) -> Place:
        """A name that is to be removed or replaced."""
        place = operand.place(call, self._view, follow=False)
        mode = self._layer.mode(place.path)
        if place.spelling.endswith("/") and mode and not stat.S_ISDIR(mode):
            raise error(errno.ENOTDIR)
        if place.spelling.rstrip("/").rpartition("/")[2] in ("", ".", ".."):
            raise error(errno.EBUSY if call.name.startswith("rename") else errno.EINVAL)
        return place

    def _remove(self, call: Call) -> Outcome:
        path = self._entry(call, _REMOVING[call.name]).path
        flags = call.integer(2) if call.name == "unlinkat" else 0
        if self._view.locate(path) == self._view.layer + path:
            self._denials.look_for_full_disk()  # a saver that failed removes its draft
        self._layer.remove(path, call.name == "rmdir" or bool(flags & _REMOVE_FOLDER))
        return 0

    def _rename(self, call: Call) -> Outcome:
        source, target = (self._entry(call, operand) for operand in _two_operands(call))
        flags, mode = (
            call.integer(4) if call.name == "renameat2" else 0,
            self._layer.mode(source.path),
        )
        if flags & ~_NO_REPLACE:
            raise error(errno.EINVAL)  # as from a file system that cannot exchange two names
        if flags and mode and self._layer.mode(target.path):
            raise error(errno.EEXIST)
        if target.spelling.endswith("/") and mode and not stat.S_ISDIR(mode):
            raise error(errno.ENOTDIR)
        self._layer.rename(source.path, target.path)
        return 0

    def _link(self, call: Call) -> Outcome:
        first, second = _two_operands(call)
        follow = call.name == "linkat" and bool(call.integer(4) & _FOLLOW_LINK)
        source = first.place(call, self._view, follow or call.text(first.path).endswith("/"))
        mode = self._layer.mode(source.path)
        if not mode or (source.spelling.endswith("/") and not stat.S_ISDIR(mode)):
            raise error(errno.ENOTDIR if mode else errno.ENOENT)
        target = second.place(call, self._view, follow=False)
        if source.path.startswith("/proc/"):  # a file that was opened without a name
            return second.redirect(target, self._layer.create(target.path))
        if target.spelling.endswith("/") and not self._layer.mode(target.path):
            raise error(errno.ENOENT)
        self._layer.link(source.path, target.path)
        return 0

    def _truncate(self, call: Call) -> Outcome:
        place = Operand(0).place(call, self._view, follow=True)
        if not stat.S_ISREG(self._layer.mode(place.path)):
            return Operand(0).redirect(place, self._view.locate(place.path))
        self._layer.require_writable(place.path)
        try:
            return Operand(0).redirect(place, self._layer.own(place.path, call.arguments[1] != 0))
        except TooLarge:
            self._denials.add(call.process, too_large(place.path))
            raise error(errno.EACCES) from None

    def _alter(self, call: Call) -> Outcome:
        """A change of mode, owner, times or attributes."""
        operand = _ALTERING.get(call.name)
        spelling = call.text(operand.path) if operand and call.arguments[operand.path] else ""
        if operand is not None and (spelling or not _may_name_a_descriptor(call, operand)):
            path = operand.place(call, self._view, operand.is_followed(call, spelling)).path
            if spelling.endswith("/") and stat.S_ISREG(self._layer.mode(path)):
                raise error(errno.ENOTDIR)
        else:
            real = call.handle(call.integer(0))
            if not real.startswith("/") or not mode_of(real) or real.startswith(self._view.layer):
                return None
            path = self._view.seen_of(real)
            if not self._view.exists(path):
                return 0
        changed = self._for_altering(path)
        if changed is None:
            return 0
        rewrite = _by_path(call, c_string(changed))
        node = self._view.node(path)
        if node and node.origin is not None and stat.S_ISDIR(mode_of(changed)) and changed != path:
            os.chmod(changed, self._layer.mode(path) if node.mode is None else node.mode)
            rewrite.afterwards = functools.partial(self._keep_mode, path)
        return rewrite

    def _for_altering(self, path: str) -> str | None:
        """None to leave the change out, where it would cost a large copy or touch a device."""
        mode = self._layer.mode(path)
        if not mode:
            raise error(errno.ENOENT)
        if self._view.locate(path) == self._view.layer + path or self._layer.is_real(path):
            return self._view.locate(path)
        if path.startswith("/proc/"):
            return None
        if stat.S_ISDIR(mode):
            return self._layer.twin(path)
        try:
            return self._layer.own(path) if stat.S_ISREG(mode) or stat.S_ISLNK(mode) else None
        except TooLarge:
            return None

    def _keep_mode(self, folder: str, result: int) -> None:
        """In the journal, since the guard must still be able to write the twin."""
        twin = self._view.layer + folder
        self._layer.log("mode", folder, mode_of(twin))
        os.chmod(twin, 0o700)


def _two_operands(call: Call) -> tuple[Operand, Operand]:
    is_old_form = call.name in ("rename", "link")
    return (Operand(0), Operand(1)) if is_old_form else (Operand(1, 0), Operand(3, 2))


def _may_name_a_descriptor(call: Call, operand: Operand) -> bool:
    is_flagged = operand.flags is not None and call.integer(operand.flags) & EMPTY_PATH
    return operand.folder is not None and bool(is_flagged or not call.arguments[operand.path])


def _by_path(call: Call, path: bytes) -> Rewrite:
    name = _ALTERING_OPEN.get(call.name)
    if name is None:
        return Rewrite({_ALTERING[call.name].path: path})
    if _ALTERING[name].folder is None:
        return Rewrite({0: path}, name)
    return Rewrite(dict(enumerate([CURRENT_FOLDER, path, *call.arguments[1:3], 0])), name)
