"""Whether this process has an accelerator and has opened it, and who may use it."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, Protocol

from ...evidence.base import Frame, innermost_user_frame
from ...evidence.devices import (
    Accelerator,
    DeviceInChild,
    DeviceInThread,
    DeviceInWorker,
    DeviceKind,
)
from ...evidence.rehearsal import DeviceChosen
from ...protocol import heartbeat
from ..core import frames
from ..core.process import process
from ..core.registry import Event
from . import visible

# In a loader's worker: answers with the path under which its dataset holds this tensor.
HOLDER_OF: Event[Callable[[Any], str | None]] = Event()


class StandIn(Protocol):
    """The switch of a simulated accelerator, for the calling thread."""

    def is_on(self) -> bool: ...

    def turn_on(self) -> None: ...

    def turn_off(self) -> None: ...

    def in_trial(self) -> AbstractContextManager[None]: ...


def rule_error(cls: type[Exception], message: str) -> Exception:
    """An error that the real device would raise too."""
    error = cls(message)
    error.simulated = True  # type: ignore[attr-defined]
    return error


class DeviceContext:
    def __init__(self) -> None:
        self.kind: DeviceKind = ""
        self.count = 0
        # The script has asked for that number.
        self.was_counted = False
        self.version = ""
        # Other names that lead to it, as "cuda" does once an NPU job has asked for that.
        self.aliases: list[str] = []
        self._stand_in: StandIn | None = None
        self.initialised = False
        # The driver has been opened, which is enough to rule the device out for forked children.
        self.opened = False
        self.in_bad_fork = False
        # Those that the real job's process would see, where that is certain.
        self.real_devices: list[str] | None = None
        self._is_bound = False
        self._child_started_at: Frame | None = None
        self._thread = threading.local()
        self._main_threads_index = 0
        self._reported: set[Any] = set()

    def adopt(self, kind: DeviceKind, count: int, stand_in: StandIn | None = None) -> None:
        self.kind, self.count, self._stand_in = kind, count, stand_in

    @property
    def simulated(self) -> bool:
        return self._stand_in is not None

    def note_counted(self) -> None:
        self.was_counted = True
        self.announce()

    def note_version(self, version: str) -> None:
        self.version = version

    def is_new(self, *what: Any) -> bool:
        """True the first time that this process asks."""
        key = (os.getpid(), *what)
        was_known = key in self._reported
        self._reported.add(key)
        return not was_known

    def announce(self) -> None:
        facts = (self.kind, self.simulated, self.count, self.initialised, self.version)
        if not process.is_examining() and self.is_new("seen", *facts, self.was_counted):
            process.emit(Accelerator(*facts, self.was_counted))

    def open_driver(self) -> None:
        self._open()
        self.announce()

    def _open(self) -> None:
        if not self.opened:  # the driver reads the list once
            self.real_devices = visible.of_real_job(self.kind)
        self.opened = True

    def note_initialised(self) -> None:
        self.initialised = True
        self.announce()

    def current_index(self) -> int:
        return int(getattr(self._thread, "index", 0))

    def has_chosen(self) -> bool:
        return hasattr(self._thread, "index") or self._is_bound

    def bind(self) -> None:
        """A process group or a barrier was told which device is this rank's."""
        self._is_bound = True

    def choose(self, index: int) -> None:
        """Each thread has a current device of its own."""
        self._thread.index = index
        if threading.current_thread() is threading.main_thread():
            self._main_threads_index = index

    def note_index(self, index: int, is_explicit: bool) -> None:
        """Record which devices a rank uses, and where it first does."""
        is_rehearsed = process.plan.command == "rehearse" and not process.is_loading()
        if is_rehearsed and self.is_new(index, is_explicit):
            # From a copy: a look at the variable itself would pass for the script's own.
            local_rank = int(dict(os.environ).get("LOCAL_RANK", process.rank))
            place, offered = frames.caller(), process.seat.devices or self.count
            process.emit(DeviceChosen(index, is_explicit, local_rank, place, offered))

    def use(self, tensor: Any = None) -> None:
        """The stand-in is about to do something that needs a device context."""
        if self.kind == "npu":
            self._note_thread()
        if self.initialised and not process.is_loading():
            return
        self.note_use(self.in_bad_fork, tensor)
        if self.in_bad_fork and not process.scanning:
            name = self.kind.upper()
            raise rule_error(
                RuntimeError,
                f"Cannot re-initialize {name} in forked subprocess. To use {name} "
                "with multiprocessing, you must use the 'spawn' start method",
            )
        self._open()
        self.note_initialised()

    def note_use(self, refused: bool, tensor: Any = None) -> None:
        """Record a use by a loader or by a forked child, on a real device or the stand-in."""
        if process.is_loading():
            self._note_use_by_loader(refused, tensor)
        elif refused and self.is_new("child"):
            place = self._child_started_at
            process.emit(DeviceInChild(self.kind, self.simulated, frames.stack(), place))

    def _note_use_by_loader(self, refused: bool, tensor: Any) -> None:
        if process.scanning and process.plan.command == "rehearse":
            return  # it only looks for extremes; the matrix has tried the loader
        trial = process.trial
        stage = "sample" if process.scanning else heartbeat.STAGES[process.heartbeat().read()[1]]
        is_loaders_own_work = process.is_worker or stage in ("sample", "collate")
        if not is_loaders_own_work or (trial and trial.purpose != "matrix"):
            return
        if not process.is_loading_in_this_thread():
            return  # the job trains on while a thread of its own loads
        # Only the first use is reported, since later ones work on what the first has made.
        on_arrival = process.is_reimporting()
        if self.is_new("loader", trial and trial.id, on_arrival):
            loader, trial_id = (trial.loader, trial.id) if trial else (process.scanning, "")
            held = HOLDER_OF.ask(tensor) if tensor is not None else None
            what = (self.kind, self.simulated, stage, frames.stack(), refused, held or "")
            process.emit(DeviceInWorker(loader, trial_id, *what, on_arrival))

    def _note_thread(self) -> None:
        thread = threading.current_thread()
        if hasattr(self._thread, "index") or thread is threading.main_thread():
            return
        stack = frames.stack()
        if innermost_user_frame(stack) and not process.is_loading():
            self._thread.index = 0
            process.emit(
                DeviceInThread(self.simulated, thread.name, self._main_threads_index, stack)
            )

    def note_child_start(self) -> None:
        self._child_started_at = frames.caller()

    def note_worker_start(self) -> None:
        """Ascend's runtime initialises the NPU before it starts a loader's workers."""
        self.opened |= self.kind == "npu"

    def after_fork(self) -> None:
        self.in_bad_fork, self.initialised = self.in_bad_fork or self.opened, False

    @contextlib.contextmanager
    def kept_through_trial(self) -> Iterator[None]:
        """Our trials see the stand-in, and leave its state as they found it."""
        if self._stand_in is None:
            yield
            return
        before = self.initialised, self.opened
        try:
            with self._stand_in.in_trial():
                yield
        finally:
            self.initialised, self.opened = before

    def pause_stand_in(self) -> None:
        """In a scanner: the stand-in slows every call on a tensor, and few datasets need it."""
        if self._stand_in is not None:
            self._stand_in.turn_off()

    def resume_stand_in(self) -> bool:
        """Whether it had been paused."""
        if self._stand_in is None:
            return False
        was_paused = not self._stand_in.is_on()
        self._stand_in.turn_on()
        return was_paused


context = DeviceContext()
