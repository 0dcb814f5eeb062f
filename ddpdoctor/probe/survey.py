"""The main module behind `ddpdoctor env`, run by the job's interpreter. It needs no torch.

Arguments: the evidence file, and the seconds to wait for other ranks.
"""

from __future__ import annotations

import contextlib
import ctypes
import datetime
import importlib.metadata
import importlib.util
import multiprocessing
import os
import platform
import re
import resource
import socket
import sys
import time
from typing import Any

from ..evidence.base import decode, encode
from ..evidence.log import Writer
from ..evidence.survey import AllReduced, Node, Peers, Surveyed

_PACKAGES = (
    "numpy torchvision torch_npu paddlepaddle paddlepaddle-gpu lightning pytorch-lightning "
    "transformers accelerate deepspeed datasets"
)
_SHOWN = re.compile(
    r"(TORCH_)?(NCCL|HCCL|GLOO)_\w+|(CUDA|HIP|ROCR|ASCEND_RT)_VISIBLE_DEVICES|ZE_AFFINITY_MASK"
    r"|OMP_NUM_THREADS|CUDA_LAUNCH_BLOCKING"
)
_SECRET_NAME = re.compile(r"KEY|TOKEN|SECRET|PASS|CRED|AUTH|COMM_ID")
_PLAIN_VALUE = re.compile(r"[\w.,:^=/ +-]{0,120}")
_ELEMENTS = 1 << 20
_ROUNDS = 5


def _variables() -> dict[str, str]:
    return {
        name: value if _PLAIN_VALUE.fullmatch(value) and not _SECRET_NAME.search(name) else "(set)"
        for name, value in sorted(os.environ.items())
        if _SHOWN.fullmatch(name)
    }


def _packages() -> dict[str, str]:
    versions = {}
    for name in _PACKAGES.split():
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions


def _shm_size() -> int:
    with contextlib.suppress(OSError):
        status = os.statvfs("/dev/shm")
        return status.f_blocks * status.f_frsize
    return 0


def _note_driver(node: Node) -> None:
    with contextlib.suppress(OSError), open("/proc/driver/nvidia/version") as file:
        node.driver = next(iter(re.findall(r"\d+\.\d+(?:\.\d+)?", file.readline())), "")
    with contextlib.suppress(OSError, AttributeError):
        version = ctypes.c_int()
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
        if version.value:
            node.driver_supports = f"{version.value // 1000}.{version.value % 1000 // 10}"


def _note_torch(node: Node) -> None:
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


def describe() -> Node:
    node = Node(
        rank=int(os.environ.get("RANK") or 0),
        host=socket.gethostname(),
        python=platform.python_version(),
        start_method=multiprocessing.get_all_start_methods()[0],
        open_file_limit=resource.getrlimit(resource.RLIMIT_NOFILE)[0],
        shm_size=_shm_size(),
        interfaces=[name for _, name in socket.if_nameindex()],
        has_infiniband=os.path.isdir("/dev/infiniband"),
        variables=_variables(),
        packages=_packages(),
        local_ranks=int(os.environ.get("LOCAL_WORLD_SIZE") or 1),
    )
    _note_driver(node)
    if importlib.util.find_spec("torch") is not None:
        try:
            _note_torch(node)
        except Exception as error:
            node.torch_error = _headline(error)
    return node


def _headline(error: Exception) -> str:
    return f"{type(error).__name__}: {(str(error).strip().splitlines() or [''])[0][:300]}"


def _meet(node: Node, peers: Peers, patience: datetime.timedelta) -> Any:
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


def _all_reduce(node: Node, peers: Peers, store: Any, patience: datetime.timedelta) -> AllReduced:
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
        result.error = _headline(error)
    return result


def main() -> None:
    writer, seconds = Writer(sys.argv[1]), float(sys.argv[2])
    node = describe()
    writer.write(Surveyed(node))
    size = int(os.environ.get("WORLD_SIZE") or 1)
    if size < 2 or "MASTER_ADDR" not in os.environ or not node.torch:
        return
    peers, patience = Peers(size, [], seconds), datetime.timedelta(seconds=seconds)
    try:
        store = _meet(node, peers, patience)
    except Exception as error:
        peers.error = _headline(error)
    writer.write(peers)
    if len(peers.nodes) == size:
        writer.write(_all_reduce(node, peers, store, patience))
    os._exit(0)  # tearing down a group that failed can hang
