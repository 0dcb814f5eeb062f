"""This process's standing with its accelerator, and the rules about who may use it."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from typing import Any

from ...evidence import pulse
from ...evidence.base import Frame, innermost_user_frame
from ...evidence.devices import Accelerator, DeviceInChild, DeviceInThread, DeviceInWorker
from ...evidence.rehearsal import DeviceChosen
from .. import frames, state

# "cuda", "npu", "xpu" or "mps"; empty where there is neither a device nor a stand-in.
kind = ""
# Other names that lead to it, as "cuda" does after torch_npu's transfer_to_npu.
aliases: list[str] = []
simulated = False
count = 0
version = ""
initialised = False
# The driver has been opened, which is enough to rule the device out for forked children.
opened = False
in_bad_fork = False
# Set in a worker: the path under which its dataset holds a tensor.
holder_of: Callable[[Any], str] = lambda tensor: ""  # noqa: E731
started_at: Frame | None = None
# The process groups in which gloo stands for NCCL or HCCL; and whether they were given a device.
device_groups: set[str] = set()
is_bound = False

_thread = threading.local()
_process_device = 0
_reported: set[Any] = set()


def rule_error(cls: type[Exception], message: str) -> Exception:
    """An error that the real device would raise too."""
    error = cls(message)
    error.simulated = True  # type: ignore[attr-defined]
    return error


def is_new(*what: Any) -> bool:
    """True the first time that this process asks."""
    key = (os.getpid(), *what)
    was_known = key in _reported
    _reported.add(key)
    return not was_known


def announce() -> None:
    if not state.is_loading() and not state.scanning and is_new("seen", kind, initialised):
        state.emit(Accelerator(kind, simulated, count, initialised, version))


def open_driver() -> None:
    global opened
    opened = True
    announce()


def current_index() -> int:
    return int(getattr(_thread, "index", 0))


def has_chosen() -> bool:
    return hasattr(_thread, "index") or is_bound


def choose(index: int) -> None:
    """Each thread has a current device of its own."""
    global _process_device
    _thread.index = index
    if threading.current_thread() is threading.main_thread():
        _process_device = index


def note_index(index: int, is_explicit: bool) -> None:
    """Which devices a rank uses, and where it first does."""
    if state.plan.command == "rehearse" and not state.is_loading() and is_new(index, is_explicit):
        # From a copy: a look at the variable itself would pass for the script's own.
        local_rank = int(dict(os.environ).get("LOCAL_RANK", state.rank))
        state.emit(DeviceChosen(index, is_explicit, local_rank, frames.caller()))


def use(tensor: Any = None) -> None:
    """The stand-in is about to do something that needs a device context."""
    global initialised, opened
    if kind == "npu":
        note_thread()
    if initialised and not state.is_worker and state.trial is None:
        return
    note_use(in_bad_fork, tensor)
    if in_bad_fork and not state.scanning:
        raise rule_error(
            RuntimeError,
            f"Cannot re-initialize {kind.upper()} in forked subprocess. To use {kind.upper()} "
            "with multiprocessing, you must use the 'spawn' start method",
        )
    initialised = opened = True
    announce()


def note_use(refused: bool, tensor: Any = None) -> None:
    """Record a use by a loader or by a forked child, on a real device or the stand-in."""
    if state.is_loading():
        _note_use_by_loader(refused, tensor)
    elif refused and is_new("child"):
        state.emit(DeviceInChild(kind, simulated, frames.stack(), started_at))


def _note_use_by_loader(refused: bool, tensor: Any) -> None:
    trial = state.trial
    stage = "sample" if state.scanning else pulse.STAGES[state.pulse().read()[1]]
    is_loaders_own_work = state.is_worker or stage in ("sample", "collate")
    if not is_loaders_own_work or (trial and trial.purpose != "matrix"):
        return
    if not state.is_loading_in_this_thread():  # the job trains on while a thread of its own loads
        return
    # Only the first use is reported: what follows it works on what it made.
    if is_new("loader", trial and trial.id):
        loader = trial.loader if trial else state.scanning
        held = holder_of(tensor) if tensor is not None else ""
        trial_id = trial.id if trial else ""
        stack = frames.stack()
        state.emit(DeviceInWorker(loader, trial_id, kind, simulated, stage, stack, refused, held))


def note_thread() -> None:
    if hasattr(_thread, "index") or threading.current_thread() is threading.main_thread():
        return
    stack = frames.stack()
    if innermost_user_frame(stack) and not state.is_loading():
        _thread.index = 0
        state.emit(
            DeviceInThread(simulated, threading.current_thread().name, _process_device, stack)
        )


def _after_fork() -> None:
    global initialised, in_bad_fork
    in_bad_fork, initialised = in_bad_fork or opened, False


os.register_at_fork(after_in_child=_after_fork)
