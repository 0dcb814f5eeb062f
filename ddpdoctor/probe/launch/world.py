"""Choose which ranks of the real job run here, and what each is told of the others."""

from __future__ import annotations

import math
from dataclasses import dataclass

from ...protocol.plan import Plan
from ...protocol.seat import DEFAULT_RANKS, USUAL_NODE, Seat


@dataclass(frozen=True)
class World:
    """The real job, as far as its launch line says. 0 stands for a number that it leaves open."""

    nodes: int = 1
    per_node: int = 0
    # Where the nodes are not all equally full.
    total: int = 0
    devices_per_node: int = 0
    # Each rank sees only the devices that are its own.
    devices_per_rank: int = 0

    def is_known(self, plan: Plan) -> bool:
        return bool(self.per_node or plan.world_size)

    def ranks_per_node(self, plan: Plan) -> int:
        return self.per_node or plan.nproc or DEFAULT_RANKS

    def size(self, plan: Plan) -> int:
        return plan.world_size or self.total or self.ranks_per_node(plan) * self.nodes

    def seats(self, plan: Plan) -> list[Seat]:
        size = self.size(plan)
        if plan.at_real_size:
            guess = math.ceil(size / self.nodes) if self.nodes > 1 else USUAL_NODE
            per_node = min(size, self.per_node or guess)
            ranks = sorted({0, min(plan.second_rank or size, size - 1)})
        else:
            size = plan.nproc or min(size, DEFAULT_RANKS)
            # Where each rank has a node to itself, the script may count on its first device.
            per_node = 1 if self.per_node == 1 and self.nodes > 1 else size
            ranks = list(range(size))
        return [self._seat(plan, rank, size, per_node, len(ranks)) for rank in ranks]

    def _seat(self, plan: Plan, rank: int, size: int, per_node: int, started: int) -> Seat:
        node, local_rank = divmod(rank, per_node)
        seat = Seat(rank, size, local_rank, per_node, node, math.ceil(size / per_node))
        seat.real_size, seat.started = self.size(plan), started
        seat.is_crowded = per_node > self.per_node
        if per_node == 1:  # it may start a process for each device that it finds
            seat.devices = min(DEFAULT_RANKS, self.devices_per_node or 1 + (seat.nodes == 1))
        else:
            seat.devices = max(per_node, self.devices_per_node if plan.at_real_size else 0)
        seat.device_set = rank if self.devices_per_rank else node
        # NCCL would find two ranks on one of this machine's devices.
        is_apart = seat.nodes > 1 or (self.devices_per_rank > 0 and size > 1)
        seat.needs_stand_in = is_apart and not plan.makes_up_peers
        return seat
