"""Send Python's file operations through the scratch layer."""

from __future__ import annotations

import builtins
import errno
import functools
import io
import os
import posix
import re
import stat
import sys
from collections.abc import Callable
from typing import Any

from ..core import events
from ..core.process import process
from ..introspect import descriptors
from .layer import Denied, Layer, error, mode_of
from .listing import Listing

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND
_NOT_DATA = re.compile(
    r"^/(proc|sys|etc|usr/lib|usr/share/(locale|zoneinfo)|lib|lib64|dev(?!/shm/))(/|$)"
    r"|^/dev/shm/sem\.|/(site|dist)-packages(/|$)|/lib/python\d|\.(pyc?|so[.\d]*)$"
)
_real_open = io.open
# Open folders whose real path does not tell the path that the job knows them by.
_opened_as: dict[int, tuple[str, str]] = {}


@functools.cache
def layer() -> Layer:
    folder, plan = process.folder, process.plan
    return Layer(folder.layer, folder.journal, plan.writable, plan.caches)


def resolved(path: Any, dir_fd: int | None = None, follow: bool = True) -> str:
    layer().is_empty()
    if isinstance(path, int):
        return _path_of(path)
    name = os.fsdecode(path)
    if not name:
        raise error(errno.ENOENT, name)
    return layer().resolve(name if dir_fd is None else os.path.join(_path_of(dir_fd), name), follow)


def readable(path: Any, dir_fd: int | None = None, follow: bool = True) -> Any:
    """What to hand to the system in order to read `path`."""
    if not isinstance(path, (str, bytes, os.PathLike)) or layer().is_empty():
        return path
    seen = resolved(path, dir_fd, follow)
    real = layer().locate(seen)
    if real is None:
        raise error(errno.ENOENT, os.fspath(path))  # type: ignore[arg-type]
    if real == seen and _leads_to(path, dir_fd, follow, real):
        return path
    return os.fsencode(real) if isinstance(path, bytes) else real


def writable(path: Any, keep_content: bool = False) -> str:
    """What to hand to the system in order to write `path`."""
    seen = resolved(path)
    return seen if layer().admits(seen) else layer().for_writing(seen, keep_content)


def note_read(path: Any) -> None:
    if isinstance(path, (str, bytes, os.PathLike)):
        events.file_read.emit(os.fsdecode(path))


def is_data(path: str) -> bool:
    """False for the code and system files that loading a sample opens along the way."""
    is_ours = path.startswith(process.folder.notes)
    return not (_NOT_DATA.search(path) or is_ours or descriptors.is_tensor_file(path))


def _leads_to(path: Any, dir_fd: int | None, follow: bool, real: str) -> bool:
    """Whether the system would reach `real` from the job's own spelling of the path."""
    if dir_fd is None and os.path.join(posix.getcwd(), os.fsdecode(path)) == real:
        return True
    try:
        found = posix.stat(path, dir_fd=dir_fd, follow_symlinks=follow)
    except OSError:
        return not mode_of(real)
    try:
        return os.path.samestat(found, posix.stat(real, follow_symlinks=follow))
    except OSError:
        return False


def _path_of(descriptor: int) -> str:
    real = descriptors.real_path(descriptor)
    recorded, seen = _opened_as.get(descriptor, ("", ""))
    return seen if recorded == real else layer().as_seen(real)


def _os_open(path: Any, flags: int, mode: int = 0o777, *, dir_fd: int | None = None) -> int:
    follow = not flags & (os.O_NOFOLLOW | os.O_EXCL)
    if not flags & os.O_WRONLY:
        note_read(path)
    if flags & _WRITING:
        seen = resolved(path, dir_fd, follow)
        if layer().admits(seen) if flags & os.O_CREAT else layer().passes_through(seen):
            real = seen
        elif flags & os.O_EXCL and flags & os.O_CREAT:
            real = layer().for_creating(seen)
        elif flags & os.O_CREAT or layer().exists(seen):
            real = layer().for_writing(seen, keep_content=not flags & os.O_TRUNC)
        else:
            raise error(errno.ENOENT, seen)
        return posix.open(real, flags, mode)
    real = readable(path, dir_fd, follow)
    descriptor = posix.open(real, flags, mode, dir_fd=dir_fd)
    if real is not path:
        _opened_as[descriptor] = (real, resolved(path, dir_fd, follow))
    elif _opened_as:
        _opened_as.pop(descriptor, None)
    return descriptor


def _opener(path: Any, flags: int) -> int:
    return _os_open(path, flags, 0o666)


def _open(file: Any, *args: Any, **kwargs: Any) -> Any:
    if len(args) < 7 and kwargs.get("opener") is None and not isinstance(file, int):
        kwargs["opener"] = _opener
    return _real_open(file, *args, **kwargs)


def _reading(name: str, follows: bool = True) -> Callable[..., Any]:
    real = getattr(posix, name)

    def read(path: Any, *args: Any, **kwargs: Any) -> Any:
        follow = kwargs.get("follow_symlinks", follows)
        return real(readable(path, kwargs.get("dir_fd"), follow), *args, **kwargs)

    return read


def _changing(name: str, follows: bool = True) -> Callable[..., Any]:
    """For calls that change an existing file's length or metadata."""
    real = getattr(posix, name)

    def change(path: Any, *args: Any, **kwargs: Any) -> Any:
        follow = kwargs.get("follow_symlinks", follows)
        seen = resolved(path, kwargs.pop("dir_fd", None), follow)
        if not seen.startswith("/") or layer().passes_through(seen):
            return real(path if isinstance(path, int) else seen, *args, **kwargs)
        mode = mode_of(layer().locate(seen))
        if not mode and isinstance(path, int):
            return real(path, *args, **kwargs)  # a file that has no name any more
        if not mode:
            raise error(errno.ENOENT, seen)
        if stat.S_ISREG(mode):
            return real(layer().for_writing(seen, keep_content=True), *args, **kwargs)
        return None

    return change


def _creating(name: str) -> Callable[..., Any]:
    real = getattr(posix, name)

    def create(path: Any, *args: Any, dir_fd: int | None = None, **kwargs: Any) -> Any:
        return real(_new(path, dir_fd), *args, **kwargs)

    return create


def _new(path: Any, dir_fd: int | None) -> str:
    seen = resolved(path, dir_fd, follow=False)
    return seen if layer().admits(seen) else layer().for_creating(seen)


def _mkdir(path: Any, mode: int = 0o777, *, dir_fd: int | None = None) -> None:
    seen = resolved(path, dir_fd, follow=False)
    (posix.mkdir if layer().admits(seen) else layer().make_folder)(seen, mode)


def _remove(folder: bool, path: Any, *, dir_fd: int | None = None) -> None:
    seen = resolved(path, dir_fd, follow=False)
    if layer().passes_through(seen):
        (posix.rmdir if folder else posix.unlink)(seen)
    else:
        layer().remove(seen, folder)


def _rename(
    src: Any, dst: Any, *, src_dir_fd: int | None = None, dst_dir_fd: int | None = None
) -> None:
    source, target = resolved(src, src_dir_fd, False), resolved(dst, dst_dir_fd, False)
    free_source = layer().passes_through(source)
    # A cache takes in only new files. Renaming one of its own would leave a real copy behind.
    free_target = layer().admits(target) if free_source else layer().passes_through(target)
    if free_source and free_target:
        posix.rename(source, target)
    elif not free_source and not free_target:
        layer().rename(source, target)
    else:
        _move_by_copy(source, target)


def _move_by_copy(source: str, target: str) -> None:
    import shutil

    if os.path.islink(source) or not os.path.isdir(source):
        shutil.copy2(source, target, follow_symlinks=False)
        os.unlink(source)
        return
    if os.path.isdir(target):
        os.rmdir(target)
    shutil.copytree(source, target, symlinks=True)
    shutil.rmtree(source)


def _symlink(
    src: Any, dst: Any, target_is_directory: bool = False, *, dir_fd: int | None = None
) -> None:
    posix.symlink(src, _new(dst, dir_fd))


def _link(src: Any, dst: Any, **kwargs: Any) -> None:
    source = resolved(src, kwargs.get("src_dir_fd"))
    if not layer().exists(source):
        raise error(errno.ENOENT, source)
    # A hard link to a real file would let later writes reach it.
    posix.link(writable(source, keep_content=True), _new(dst, kwargs.get("dst_dir_fd")))


def _merged_names(path: Any) -> list[Any] | None:
    if layer().is_empty():
        return None
    folder = resolved(path)
    if not layer().is_touched(folder):
        return None
    names = layer().names_in(folder)
    return [os.fsencode(name) for name in names] if isinstance(path, bytes) else names


def _listdir(path: Any = None) -> list[Any]:
    path = "." if path is None else path
    names = _merged_names(path)
    return posix.listdir(readable(path)) if names is None else names


def _scandir(path: Any = None) -> Any:
    path = "." if path is None else path
    names = _merged_names(path)
    if names is None and readable(path) is path:
        return posix.scandir(path)
    return Listing(path, _listdir(path) if names is None else names)


def _getcwd() -> str:
    return layer().as_seen(posix.getcwd())


class _Builtin:
    """Stands in for a built-in function: it pickles by name, and does not bind as a method."""

    def __init__(self, module: str, name: str, original: Any, call: Callable[..., Any]) -> None:
        functools.update_wrapper(self, original)
        self.__module__, self._name, self._call = module, name, call

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return self._call(*args, **kwargs)
        except OSError as failure:
            failure.from_system = not isinstance(failure, Denied)  # type: ignore[attr-defined]
            if args and isinstance(args[0], (str, os.PathLike)) and self._name not in _TWO_PATHS:
                failure.filename = os.fspath(args[0])
            raise

    def __reduce__(self) -> str:
        return self._name


_TWO_PATHS = ("rename", "replace", "link", "symlink")


def _replacements() -> dict[str, Callable[..., Any]]:
    table: dict[str, Callable[..., Any]] = {
        "open": _os_open,
        "mkdir": _mkdir,
        "rmdir": functools.partial(_remove, True),
        "unlink": functools.partial(_remove, False),
        "remove": functools.partial(_remove, False),
        "rename": _rename,
        "replace": _rename,
        "symlink": _symlink,
        "link": _link,
        "listdir": _listdir,
        "scandir": _scandir,
        "getcwd": _getcwd,
    }
    groups: list[tuple[Callable[[str], Callable[..., Any]], str]] = [
        (_reading, "stat access chdir statvfs listxattr getxattr"),
        (functools.partial(_reading, follows=False), "lstat readlink"),
        (_changing, "chmod chown utime truncate setxattr removexattr"),
        (functools.partial(_changing, follows=False), "lchown"),
        (_creating, "mkfifo mknod"),
    ]
    for make, names in groups:
        table.update({name: make(name) for name in names.split() if hasattr(posix, name)})
    table["access"] = functools.partial(_access, table["access"])
    for name in ("unlink", "remove", "rename", "replace", "stat", "lstat", "listdir", "scandir"):
        table[name] = functools.partial(_supplying, table[name])
    return table


def _access(read: Callable[..., bool], *args: Any, **kwargs: Any) -> bool:
    try:
        return read(*args, **kwargs)
    except OSError:
        return False


def _supplying(call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    try:
        return call(*args, **kwargs)
    except FileNotFoundError:
        is_named = args and isinstance(args[0], (str, os.PathLike))
        if not is_named or not events.file_missing.ask(os.fsdecode(args[0])):
            raise
    return call(*args, **kwargs)


def install() -> None:
    """Not a `Patch`: if this fails, the job must not start at all."""
    layer()
    opening = functools.partial(_supplying, _open)
    swaps = {id(_real_open): _Builtin("io", "open", _real_open, opening)}
    for name, call in _replacements().items():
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
    if not process.plan.landlock:
        sys.addaudithook(_refuse_escaped_write)


def _refuse_escaped_write(event: str, args: tuple[Any, ...]) -> None:
    """Without Landlock, stop what bypasses the functions above, such as `io.FileIO`."""
    if event != "open" or isinstance(args[0], int) or not args[2] & _WRITING:
        return
    if sys._getframe(1).f_globals.get("__name__") in (__name__, Layer.__module__):
        return
    path = os.path.abspath(os.fsdecode(args[0]))
    if not layer().admits(path) and not path.startswith(process.folder.root):
        raise Denied(errno.EACCES, "ddpdoctor's guard cannot divert this write", path)
