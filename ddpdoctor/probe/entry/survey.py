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

from ...evidence.survey import Node, Peers, Surveyed
from ...protocol.log import Writer
from ..integrations.torch import survey as torch_survey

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
            torch_survey.note_build(node)
        except Exception as error:
            node.torch_error = torch_survey.headline(error)
    return node


def main() -> None:
    writer, seconds = Writer(sys.argv[1]), float(sys.argv[2])
    node = describe()
    writer.write(Surveyed(node))
    size = int(os.environ.get("WORLD_SIZE") or 1)
    if size < 2 or "MASTER_ADDR" not in os.environ or not node.torch:
        return
    peers, patience = Peers(size, [], seconds), datetime.timedelta(seconds=seconds)
    try:
        store = torch_survey.meet(node, peers, patience)
    except Exception as error:
        peers.error = torch_survey.headline(error)
    writer.write(peers)
    if len(peers.nodes) == size:
        writer.write(torch_survey.all_reduce(node, peers, store, patience))
    os._exit(0)  # tearing down a group that failed can hang
