"""Records of `ddpdoctor attach`: the processes of a job that we did not start."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from .base import Frame, Record

Role = Literal["rank", "worker", "launcher", "helper"]


@dataclass
class Sampled(Record):
    """One process of the job. `number` is the rank's or the worker's."""

    process: int
    parent: int
    role: Role
    number: int | None
    status: str
    seconds: float
    cpu_share: float
    world_size: int = 0
    # The main thread's, from the outermost frame inwards; and whether it or its variables changed.
    stack: list[Frame] = field(default_factory=list)
    has_moved: bool = False
    system_call: str = ""
    # Why there is no stack, and what would help.
    no_stack: str = ""
    # Not even its libraries' frames changed, and it touched no new memory and no file.
    is_still: bool = False
    has_device: bool = False
