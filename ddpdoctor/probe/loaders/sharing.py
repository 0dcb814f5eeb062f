"""In a forked worker: notice that loading uses a file position or socket of its parent's."""

from __future__ import annotations

import contextlib
import fcntl
import os
import stat
from collections.abc import Callable
from itertools import islice
from typing import Any, Literal

from ...evidence.measures import SharedHandle
from ..core import frames, patching
from ..core.patching import wrap
from ..core.process import process
from ..introspect import descriptors, source, values

_MAX_FILES = 32
_CHECKED_SAMPLES = 64


def _identity(descriptor: int) -> tuple[int, int] | None:
    with contextlib.suppress(OSError):
        status = os.fstat(descriptor)
        return status.st_dev, status.st_ino
    return None


def _descriptor_of(value: Any) -> int | None:
    if type(value).__module__ in ("_io", "io", "socket", "ssl"):
        with contextlib.suppress(Exception):
            return int(value.fileno())
    return None


class Inherited:
    """Made before any of the user's code runs in the worker."""

    def __init__(self, trial: str) -> None:
        self._trial = trial
        self._checks = 0
        self.roots: dict[str, Any] = {}
        self._is_loading = False
        # A duplicate keeps sharing the parent's position if the worker opens the file anew.
        self._files: dict[int, tuple[int, int, int]] = {}
        for descriptor, position in islice(descriptors.readable_files().items(), _MAX_FILES):
            with contextlib.suppress(OSError):
                if not fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_APPEND:
                    size = os.fstat(descriptor).st_size
                    self._files[descriptor] = (os.dup(descriptor), position, size)
        self._sockets = {_identity(d) for d in descriptors.all_open() if _is_socket(d)}
        readers = (
            ("socket", "socket.recv"),
            ("socket", "socket.recv_into"),
            ("ssl", "SSLSocket.read"),
        )
        patching.install(*(wrap(module, name, self._on_receive) for module, name in readers))

    def _on_receive(self, real: Callable[..., Any], channel: Any, *args: Any, **kwargs: Any) -> Any:
        identity = _identity(channel.fileno()) if self._is_loading else None
        if identity is not None and identity in self._sockets:
            self._sockets.discard(identity)
            self._report(channel.fileno(), "socket", "a socket")
        return real(channel, *args, **kwargs)

    def __enter__(self) -> None:
        """While a sample loads."""
        self._is_loading = True

    def __exit__(self, *_: object) -> None:
        self._is_loading = False
        self._look()

    def _look(self) -> None:
        self._checks += 1
        if self._checks > _CHECKED_SAMPLES:
            return
        for descriptor, (twin, position, size) in list(self._files.items()):
            has_moved = os.lseek(twin, 0, os.SEEK_CUR) != position
            if has_moved and os.fstat(twin).st_size == size:
                del self._files[descriptor]
                self._report(descriptor, "file", descriptors.name_of(twin), position)

    def _report(
        self, descriptor: int, kind: Literal["file", "socket"], name: str, position: int = 0
    ) -> None:
        record = SharedHandle(
            self._trial,
            kind,
            name,
            descriptor,
            position,
            place=frames.caller() if kind == "socket" else None,
        )
        held = next(
            (h for h in source.reachable(self.roots) if _descriptor_of(h.value) == descriptor),
            None,
        )
        # Name the user's own attribute, such as a ZipFile, and not the file object inside that.
        while held and held.parent and _is_librarys(held.parent.value):
            held = held.parent
        if held is not None:
            record.path = held.path
            store = source.stored_at(held)
            if store is not None:
                record.place, record.owner = store.place, store.owner
                record.attribute, record.expression = store.attribute, store.expression
        process.emit(record)


def _is_socket(descriptor: int) -> bool:
    with contextlib.suppress(OSError):
        return stat.S_ISSOCK(os.fstat(descriptor).st_mode)
    return False


def _is_librarys(value: Any) -> bool:
    is_dataset = hasattr(type(value), "__add__") or not values.attributes(value)
    return not is_dataset and source.class_place(type(value)) is None
