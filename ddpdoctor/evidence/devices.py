"""Records about accelerators."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import Literal

from .base import Failure, Frame, Record
from .loaders import Stage

# Empty where there is neither a device nor a stand-in.
DeviceKind = Literal["", "cuda", "npu", "xpu", "mps"]
Route = Literal["process", "thread", "queue", "share_memory_"]

# What a real device answers in a child that was forked after its parent had used it.
REFUSED_AFTER_FORK = re.compile(
    r"Cannot re-initialize (CUDA|NPU|XPU) in forked|(CUDA) error: initialization error"
    r"|(CUDA) driver initialization failed"
)


@dataclass
class Accelerator(Record):
    """One of the script's own processes was told of an accelerator, or began to use it."""

    kind: DeviceKind
    simulated: bool
    count: int
    initialised: bool
    version: str = ""
    # It has asked how many devices there are.
    was_counted: bool = False


@dataclass
class OnlyWithSeveralDevices(Record):
    """A script without a launcher failed with the stand-in's devices, and not with one."""

    failure: Failure
    count: int


def is_real_device(seen: list[Accelerator]) -> bool:
    """The latest record is of the run that counts."""
    return bool(seen) and not seen[-1].simulated


@dataclass
class DeviceInWorker(Record):
    """A loader used a device. `trial` is empty in a scan; `held` is a stored tensor's path."""

    loader: str
    trial: str
    kind: DeviceKind
    simulated: bool
    stage: Stage
    frames: list[Frame]
    refused: bool
    held: str = ""
    # While a spawned worker imported the script or unpickled its dataset, as no forked one does.
    on_arrival: bool = False


@dataclass
class HandOff(Record):
    """The script started a process or thread, or shared a tensor, while using a device.

    `tensors` names what was on the device.
    """

    via: Route
    kind: DeviceKind
    simulated: bool
    place: Frame | None
    method: str = ""
    tensors: list[str] = field(default_factory=list)
    version: str = ""


@dataclass
class DeviceInChild(Record):
    """A process that the script forked used a device that its parent had initialised."""

    kind: DeviceKind
    simulated: bool
    frames: list[Frame]
    started_at: Frame | None


@dataclass
class DeviceInThread(Record):
    """A thread used an NPU without choosing one."""

    simulated: bool
    thread: str
    process_device: int
    frames: list[Frame]
