"""Records about accelerators."""

from __future__ import annotations

import re
from dataclasses import dataclass, field

from .base import Frame, Record

# What a real device answers in a child that was forked after its parent had used it.
REFUSED_AFTER_FORK = re.compile(
    r"Cannot re-initialize (CUDA|NPU|XPU) in forked|(CUDA) error: initialization error"
    r"|(CUDA) driver initialization failed"
)


@dataclass
class Accelerator(Record):
    """One of the script's own processes was told of an accelerator, or began to use it."""

    kind: str
    simulated: bool
    count: int
    initialised: bool
    version: str = ""


@dataclass
class DeviceInWorker(Record):
    """A loader used a device. `trial` is empty in a scan; `held` is a stored tensor's path."""

    loader: str
    trial: str
    kind: str
    simulated: bool
    stage: str
    frames: list[Frame]
    refused: bool
    held: str = ""


@dataclass
class HandOff(Record):
    """The script started a process or thread, or shared a tensor, while using a device.

    `via` is process, thread, queue or share_memory_; `tensors` names what was on the device.
    """

    via: str
    kind: str
    simulated: bool
    place: Frame | None
    method: str = ""
    tensors: list[str] = field(default_factory=list)
    version: str = ""


@dataclass
class DeviceInChild(Record):
    """A process that the script forked used a device that its parent had initialised."""

    kind: str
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
