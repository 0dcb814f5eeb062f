"""Records of `ddpdoctor env`: what a container has, and how its ranks reach each other."""

from __future__ import annotations

from dataclasses import dataclass, field

from .base import Record, Value


@dataclass
class Node(Value):
    rank: int
    host: str
    python: str
    start_method: str
    open_file_limit: int
    shm_size: int
    interfaces: list[str]
    has_infiniband: bool
    # Only variables that configure devices and collectives, so never a secret.
    variables: dict[str, str]
    packages: dict[str, str]
    torch: str = ""
    # Why torch, though installed, cannot be imported.
    torch_error: str = ""
    # The CUDA that torch was built for, and the newest that the driver supports.
    built_for: str = ""
    driver: str = ""
    driver_supports: str = ""
    device_kind: str = ""
    devices: list[str] = field(default_factory=list)
    # Where torch has no code for a device: its capability.
    unsupported: list[str] = field(default_factory=list)
    backends: list[str] = field(default_factory=list)
    nccl: str = ""
    local_ranks: int = 1


@dataclass
class Surveyed(Record):
    node: Node


@dataclass
class Peers(Record):
    """The ranks of a launch, as far as they answered in time."""

    world_size: int
    nodes: list[Node]
    waited: float
    error: str = ""


@dataclass
class AllReduced(Record):
    backend: str
    size: int
    seconds: float = 0.0
    error: str = ""


@dataclass
class Tools(Record):
    py_spy: str
