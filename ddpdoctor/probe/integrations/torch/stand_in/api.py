"""What `torch.cuda`, `torch.npu` and `torch.accelerator` answer for the stand-in."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
import torch.utils._device

from ....core.patching import Call
from ....core.process import process
from ....devices import visible
from ....devices.context import context, rule_error
from ....memory.forecast import ledger
from . import marks, streams

_MEMORY = process.plan.gpu_memory or 80 << 30
_RNG_STATE_BYTES = 16
_DOING_NOTHING = (
    "empty_cache manual_seed manual_seed_all seed seed_all set_rng_state set_rng_state_all "
    "reset_peak_memory_stats reset_accumulated_memory_stats reset_max_memory_allocated "
    "reset_max_memory_cached set_sync_debug_mode"
)
_NEEDING_A_CONTEXT = "init synchronize ipc_collect set_stream set_per_process_memory_fraction"
_COUNTERS = (
    "memory_cached max_memory_cached utilization memory_usage device_memory_used temperature "
    "power_draw clock_rate"
)
_KINDS_OF_NUMBER = "Float Double Half BFloat16 Long Int Short Char Byte Bool"
TENSOR_TYPES = [f"{kind}Tensor" for kind in _KINDS_OF_NUMBER.split()]
_ACCELERATOR_NAMES = {
    "current_device_index": "current_device",
    "current_device_idx": "current_device",
    "set_device_index": "set_device",
    "set_device_idx": "set_device",
    "device_index": "device",
    "get_memory_info": "mem_get_info",
}
_cuda_as_it_was: dict[str, Any] = {}


class Properties:
    """An A100's, apart from the name."""

    def __init__(self) -> None:
        self.name = f"ddpdoctor's stand-in for {context.kind.upper()}"
        self.major, self.minor, self.total_memory = 8, 0, _MEMORY
        self.multi_processor_count, self.max_threads_per_multi_processor = 108, 2048
        self.warp_size, self.is_integrated, self.is_multi_gpu_board = 32, 0, 0
        self.clock_rate, self.memory_clock_rate, self.memory_bus_width = 1410000, 1593000, 5120
        self.L2_cache_size, self.regs_per_multiprocessor = 40 << 20, 65536
        self.shared_memory_per_block, self.shared_memory_per_block_optin = 48 << 10, 163 << 10
        self.shared_memory_per_multiprocessor, self.max_threads_per_block = 164 << 10, 1024
        self.pci_domain_id, self.pci_bus_id, self.pci_device_id = 0, 0, 0
        self.gcnArchName = self.name
        self.uuid = "00000000-0000-0000-0000-000000000000"

    def __repr__(self) -> str:
        return f"DeviceProperties(name={self.name!r}, total_memory={_MEMORY >> 20}MB)"


class Device:
    """`with torch.cuda.device(1):`"""

    def __init__(self, device: Any) -> None:
        self.idx = -1 if device is None or device == -1 else marks.index_of(device)

    def __enter__(self) -> None:
        self._earlier = context.current_index()
        if self.idx >= 0:
            set_device(self.idx)

    def __exit__(self, *details: object) -> None:
        if self.idx >= 0:
            context.choose(self._earlier)


def require(index: int) -> None:
    if context.real_devices is not None and index >= len(context.real_devices):
        message = f"{context.kind.upper()} error: invalid device ordinal"
        raise rule_error(RuntimeError, f"{message} ({index}, of {len(context.real_devices)})")


def note_named(name: Any) -> Any:
    """The job is about to use this device, which is returned."""
    device = marks.named_by(name)
    if device is not None:
        context.use()
        context.note_index(device.index, is_explicit=False)
        require(device.index)
    return device


def set_device(device: Any) -> None:
    if device != -1:
        context.choose(marks.index_of(device))
        context.note_index(context.current_index(), is_explicit=True)
        context.use()
        require(context.current_index())


def device_count() -> int:
    limit = visible.limit(context.kind)
    return context.count if limit is None else min(context.count, limit)


def is_default_device() -> bool:
    return getattr(torch.utils._device, "CURRENT_DEVICE", None) is not None


def on_cpu(position: int, keyword: str) -> Call:
    """For calls that name a device which only torch itself will use."""

    def call(real: Call, *args: Any, **kwargs: Any) -> Any:
        if len(args) > position:
            if marks.named_by(args[position]) is not None:
                args = (*args[:position], "cpu", *args[position + 1 :])
        elif marks.named_by(kwargs.get(keyword, context.kind)) is not None:
            kwargs[keyword] = "cpu"
        return real(*args, **kwargs)

    return call


def _is_available() -> bool:
    # CUDA's own count opens the driver; the count by NVML does not.
    is_by_driver = os.environ.get("PYTORCH_NVML_BASED_CUDA_CHECK") != "1"
    if device_count():
        context.open_driver() if context.kind == "cuda" and is_by_driver else context.announce()
    return device_count() > 0


def _announced_count() -> int:
    context.note_counted()
    return device_count()


def _using(answer: Callable[[], Any]) -> Call:
    def call(*args: Any, **kwargs: Any) -> Any:
        context.use()
        return answer()

    return call


def constant(answer: Any) -> Call:
    return lambda *args, **kwargs: answer


def not_for_torch(truth: Any, answer: Call) -> Call:
    """torch's own code must see that there is no device, or it would call the driver."""

    def call(*args: Any, **kwargs: Any) -> Any:
        is_torch = marks.is_torch_file(sys._getframe(1).f_code.co_filename)
        return truth if is_torch else answer(*args, **kwargs)

    return call


def _allocated(device: Any = None) -> int:
    """Never 0, which jobs divide by. Only a rehearsal counts."""
    return ledger.total or 1 << 20


def _most_allocated(device: Any = None) -> int:
    return ledger.highest or 1 << 20


def _rng_state() -> Any:
    return torch.zeros(_RNG_STATE_BYTES, dtype=torch.uint8, device="cpu")


def _tensor_type(name: str) -> type:
    on_cpu = getattr(torch, name)

    class Meta(type):
        def __call__(cls, *args: Any, device: Any = None) -> Any:
            return on_cpu(*args).to(context.kind if device is None else device)

        def __instancecheck__(cls, value: Any) -> bool:
            return isinstance(value, on_cpu) and marks.device_of(value) is not None

    members = {"__module__": f"torch.{context.kind}", "dtype": on_cpu.dtype, "is_cuda": True}
    return Meta(name, (), members)


def members() -> dict[str, Any]:
    """The contents of a device's module."""
    return {
        **dict.fromkeys(_DOING_NOTHING.split(), constant(None)),
        **dict.fromkeys(_NEEDING_A_CONTEXT.split(), _using(lambda: None)),
        **dict.fromkeys(_COUNTERS.split(), constant(1 << 20)),
        **dict.fromkeys(("memory_allocated", "memory_reserved"), _allocated),
        **dict.fromkeys(("max_memory_allocated", "max_memory_reserved"), _most_allocated),
        **{name: _tensor_type(name) for name in TENSOR_TYPES},
        "is_available": not_for_torch(False, _is_available),
        "device_count": not_for_torch(0, _announced_count),
        "is_initialized": not_for_torch(False, lambda: context.initialised),
        "_is_in_bad_fork": lambda: context.in_bad_fork,
        "current_device": _using(context.current_index),
        "set_device": set_device,
        "device": Device,
        "device_of": lambda tensor: Device(marks.device_of(tensor)),
        "get_device_properties": _using(Properties),
        "get_device_name": _using(lambda: Properties().name),
        "get_device_capability": _using(lambda: (8, 0)),
        "get_arch_list": constant(["sm_80"]),
        "is_bf16_supported": not_for_torch(False, _using(lambda: True)),
        "is_tf32_supported": not_for_torch(False, _using(lambda: True)),
        "can_device_access_peer": _using(lambda: True),
        "is_current_stream_capturing": constant(False),
        "mem_get_info": _using(lambda: (_MEMORY - (1 << 20), _MEMORY)),
        "get_per_process_memory_fraction": _using(lambda: 1.0),
        "memory_stats": lambda device=None: defaultdict(int),
        "memory_summary": constant("no memory is in use on ddpdoctor's stand-in"),
        "get_rng_state": _using(_rng_state),
        "get_rng_state_all": _using(lambda: [_rng_state() for _ in range(device_count())]),
        "initial_seed": _using(torch.initial_seed),
        "Stream": streams.Stream,
        "Event": streams.Event,
        "current_stream": streams.current,
        "default_stream": streams.current,
        "stream": lambda stream: contextlib.nullcontext(),
    }


def _replace(module: Any, name: str, value: Any) -> None:
    original = getattr(module, name, None)
    if original is not None and not isinstance(value, type) and callable(value):
        # Libraries index these functions by name, and pickle finds them by it.
        value = functools.update_wrapper(_copy_of(value), original, updated=())
    setattr(module, name, value)


def _copy_of(function: Any) -> Any:
    parts = ("__code__", "__globals__", "__name__", "__defaults__", "__closure__")
    return type(function)(*(getattr(function, part) for part in parts))


def withdraw_as_cuda() -> None:
    vars(torch.cuda).update(_cuda_as_it_was)


def offer_as_cuda() -> None:
    _cuda_as_it_was.update(vars(torch.cuda))
    for name, value in members().items():
        _replace(torch.cuda, name, value)
        for part in (torch.cuda.memory, torch.cuda.random):
            if name in part.__all__:
                setattr(part, name, getattr(torch.cuda, name))
    for name in ("range_push", "range_pop", "mark"):
        _replace(torch.cuda.nvtx, name, constant(None))
    for name in ("start", "stop"):
        _replace(torch.cuda.profiler, name, constant(None))
    generators = tuple(torch._C.Generator() for _ in range(device_count()))
    _replace(torch.cuda, "default_generators", generators)


def offer_as_accelerator() -> None:
    accelerator, offered = getattr(torch, "accelerator", None), members()
    for name in getattr(accelerator, "__all__", ()):
        counterpart = offered.get(_ACCELERATOR_NAMES.get(name, name))
        if counterpart is not None and name != "get_device_capability":
            _replace(accelerator, name, counterpart)

    def current(check_available: bool = False) -> Any:
        context.announce()
        return torch.device(context.kind) if device_count() else None

    if accelerator is not None:
        _replace(accelerator, "current_accelerator", not_for_torch(None, current))
