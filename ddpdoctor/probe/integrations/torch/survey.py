"""For `ddpdoctor env`: what torch has to offer here, and whether its ranks reach each other."""

from __future__ import annotations

import contextlib
import datetime
import os
import re
import time
from typing import Any

from ....evidence.base import decode, encode
from ....evidence.survey import AllReduced, Node, Peers

_ELEMENTS = 1 << 20
_ROUNDS = 5


def note_build(node: Node) -> None:
    import torch

    node.torch, node.built_for = str(torch.__version__), torch.version.cuda or ""
    dist = torch.distributed
    for name in ("gloo", "nccl", "mpi", "ucc", "xccl", "hccl") if dist.is_available() else ():
        node.backends += [name] * bool(getattr(dist, f"is_{name}_available", bool)())
    if "nccl" in node.backends:
        with contextlib.suppress(Exception):
            node.nccl = ".".join(map(str, torch.cuda.nccl.version()))
    for kind in ("cuda", "npu", "xpu", "mps"):
        module = getattr(torch, kind, None)
        if getattr(module, "is_available", bool)():
            name_of = getattr(module, "get_device_name", lambda index: "Apple GPU")
            count = getattr(module, "device_count", lambda: 1)()
            node.device_kind, node.devices = kind, [name_of(index) for index in range(count)]
            break
    if node.device_kind == "cuda" and node.built_for:
        built = [
            (a.startswith("sm"), int(re.sub(r"\D", "", a))) for a in torch.cuda.get_arch_list()
        ]
        for major, minor in {torch.cuda.get_device_capability(n) for n in range(len(node.devices))}:
            # Compiled code serves one major version; PTX serves all later ones.
            fits = (n <= major * 10 + minor and (not sm or n // 10 == major) for sm, n in built)
            node.unsupported += [] if any(fits) else [f"{major}.{minor}"]


def headline(error: Exception) -> str:
    return f"{type(error).__name__}: {(str(error).strip().splitlines() or [''])[0][:300]}"


def meet(node: Node, peers: Peers, patience: datetime.timedelta) -> Any:
    """Exchange descriptions through the launch's store, which needs nobody but its host."""
    import torch.distributed as dist

    is_host = node.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    shared = dist.TCPStore(*address, None, is_host, patience, wait_for_workers=False)
    store = dist.PrefixStore("ddpdoctor", shared)
    store.set(f"node-{node.rank}", encode(node))
    deadline = time.monotonic() + peers.waited
    for rank in range(peers.world_size):
        with contextlib.suppress(RuntimeError):
            left = datetime.timedelta(seconds=max(0.1, deadline - time.monotonic()))
            store.wait([f"node-{rank}"], left)
            peers.nodes.append(decode(store.get(f"node-{rank}")))
    return store


def all_reduce(node: Node, peers: Peers, store: Any, patience: datetime.timedelta) -> AllReduced:
    import torch
    import torch.distributed as dist

    has_own_device = all(len(peer.devices) >= peer.local_ranks for peer in peers.nodes)
    backend = {"cuda": "nccl", "npu": "hccl", "xpu": "xccl"}.get(node.device_kind, "gloo")
    result = AllReduced(backend if has_own_device else "gloo", _ELEMENTS * 4)
    device = "cpu"
    try:
        if result.backend != "gloo":
            device = node.device_kind
            getattr(torch, device).set_device(int(os.environ.get("LOCAL_RANK") or 0))
        size = peers.world_size
        dist.init_process_group(result.backend, None, patience, size, node.rank, store)
        times = []
        for _ in range(_ROUNDS):
            ones, started = torch.ones(_ELEMENTS, device=device), time.perf_counter()
            dist.all_reduce(ones)
            total = ones[-1].item()
            times.append(time.perf_counter() - started)
            result.error = result.error or ("" if total == size else f"the sum came out as {total}")
        result.seconds = sorted(times)[_ROUNDS // 2]
        dist.barrier()
    except Exception as error:
        result.error = headline(error)
    return result
