"""Shims that carry the usual GPU training code: NCCL, DDP, mixed precision, checkpoints."""

from __future__ import annotations

import re
import sys
from typing import Any

import torch

from ....core.patching import Call, Patch, replace, wrap
from ....devices.context import context
from . import api, marks, mode

_DEVICE_BACKENDS = re.compile(r"nccl|hccl", re.I)
_INTO_ONE_TENSOR = (
    "all_gather_into_tensor all_gather_single reduce_scatter_tensor reduce_scatter_single"
)
_BEFORE_THE_CPU = 5  # torch.load asks its handlers in order; the CPU's has 10


def _with_gloo(position: int) -> Call:
    def call(real: Call, *args: Any, **kwargs: Any) -> Any:
        backend = args[position] if len(args) > position else kwargs.get("backend")
        is_default = backend is None and not position and api.device_count() > 0
        is_inherited = backend is None and bool(position and context.device_groups)
        is_for_devices = is_default or is_inherited or _DEVICE_BACKENDS.search(str(backend))
        if is_for_devices:
            context.announce()
            if len(args) > position:
                args = (*args[:position], "gloo", *args[position + 1 :])
            else:
                kwargs["backend"] = "gloo"
            kwargs.pop("pg_options", None)
        if kwargs.pop("device_id", None) is not None:
            context.bind()
            context.use()
        group = real(*args, **kwargs)
        if is_for_devices:
            context.device_groups.add(
                getattr(group or torch.distributed.group.WORLD, "group_name", "")
            )
        return group

    return call


def _barrier(real: Call, *args: Any, device_ids: Any = None, **kwargs: Any) -> Any:
    if device_ids:
        context.bind()
    return real(*args[:2], **kwargs)


def _flattened(real: Call, /, *args: Any, **kwargs: Any) -> Any:
    """NCCL takes any shapes with the right number of elements; gloo is stricter."""
    names = [
        name for name in ("output_tensor", "output", "input_tensor", "input") if name in kwargs
    ]
    kwargs.update({name: kwargs[name].view(-1) for name in names})
    return real(*(tensor.reshape(-1) for tensor in args[:2]), *args[2:], **kwargs)


def _on_cpu(position: int, keyword: str) -> Call:
    """For calls that name a device which only torch itself will use."""

    def call(real: Call, *args: Any, **kwargs: Any) -> Any:
        if len(args) > position:
            if marks.named_by(args[position]) is not None:
                args = (*args[:position], "cpu", *args[position + 1 :])
        elif marks.named_by(kwargs.get(keyword, context.kind)) is not None:
            kwargs[keyword] = "cpu"
        return real(*args, **kwargs)

    return call


def _answering_as_asked(real: Call) -> Call:
    """Not through `wrap`, as it looks at the frame of its caller."""

    def get_backend(group: Any = None) -> Any:
        truth = real(group)
        is_torch = marks.is_torch_file(sys._getframe(1).f_code.co_filename)
        if is_torch or group is not None or not context.device_groups:
            return truth
        return "hccl" if context.kind == "npu" else "nccl"

    return get_backend


def _offer_backends(c10d: Any) -> None:
    torch.distributed.is_nccl_available = api.not_for_torch(False, lambda: context.kind == "cuda")
    torch.distributed.is_hccl_available = api.not_for_torch(False, lambda: context.kind == "npu")
    torch.cuda.nccl.version = api.constant((2, 27, 0))


def _fsdp(real: Call, *args: Any, **kwargs: Any) -> None:
    real(*args, **{**kwargs, "device_id": torch.device("cpu"), "sync_module_states": False})


def _ddp(real: Call, self: Any, module: Any, *args: Any, **kwargs: Any) -> None:
    kwargs.update(zip(("device_ids", "output_device", "dim", "broadcast_buffers"), args))
    real(self, module, **{**kwargs, "device_ids": None, "output_device": None})


def _check_comm_hook(real: Call, self: Any, hook: Any) -> None:
    """Torch's own bfloat16 hooks ask for NCCL's version."""
    if not getattr(hook, "__name__", "").startswith("bf16_compress"):
        real(self, hook)


def _plain_batch_norm(real: Call, self: Any, batch: Any) -> Any:
    if batch.numel() > batch.shape[1] or not self.training:
        return torch.nn.modules.batchnorm._BatchNorm.forward(self, batch)
    # One value for each channel would be enough together with the other ranks'.
    return torch.nn.modules.batchnorm._BatchNorm.forward(self, torch.cat([batch, batch]))[:1]


def _autocast(real: Call, self: Any, device_type: str, *args: Any, **kwargs: Any) -> None:
    kwargs.update(zip(("dtype", "enabled", "cache_enabled"), args))
    if marks.named_by(device_type) is None:
        real(self, device_type, **kwargs)
        return
    real(self, "cpu", enabled=False)
    if kwargs.get("enabled", True):
        mode.note_autocast()


def _storage_to_device(storage: Any, device: Any = None, *args: Any, **kwargs: Any) -> Any:
    context.use()
    target = marks.named_by(context.kind if device is None else device)
    marks.write(getattr(storage, "_untyped_storage", storage), target)
    return storage


def _patch_checkpoints(torch: Any) -> None:
    def tag(storage: Any) -> str | None:
        return str(marks.read(storage) or "") or None

    def restore(storage: Any, location: str) -> Any:
        return _storage_to_device(storage, location) if marks.named_by(location) else None

    torch.serialization.register_package(_BEFORE_THE_CPU, tag, restore)
    torch.UntypedStorage.cuda = torch.TypedStorage.cuda = _storage_to_device


def _generator_class(real: Any) -> Any:
    class Meta(type(real)):  # type: ignore[misc]
        def __call__(cls, device: Any = "cpu") -> Any:
            if marks.named_by(device) is None:
                return real(device)
            context.use()
            return real("cpu")

        def __instancecheck__(cls, value: Any) -> bool:
            return isinstance(value, real)

    return Meta("Generator", (real,), {"__module__": "torch"})


def _default_tensor_type(real: Call, wanted: Any) -> None:
    name = wanted if isinstance(wanted, str) else f"{wanted.__module__}.{wanted.__name__}"
    is_on_device = f".{context.kind}." in name
    real(name.replace(f".{context.kind}.", "."))
    torch.set_default_device(context.kind if is_on_device else None)


_DIST, _C10D, _MESH = (f"torch.distributed{n}" for n in ("", ".distributed_c10d", ".device_mesh"))
_DDP = "nn.parallel.DistributedDataParallel"
PATCHES = [
    wrap(_C10D, "init_process_group", _with_gloo(0), "device use", also_in=_DIST),
    wrap(_C10D, "new_group", _with_gloo(2), also_in=_DIST),
    wrap(_C10D, "barrier", _barrier, also_in=_DIST),
    *(wrap(_C10D, name, _flattened, also_in=_DIST) for name in _INTO_ONE_TENSOR.split()),
    Patch(_C10D, "the backends that torch.distributed offers", _offer_backends),
    replace(_DIST, "get_backend", _answering_as_asked),
    wrap(_MESH, "DeviceMesh.__init__", _on_cpu(1, "device_type")),
    wrap(_MESH, "init_device_mesh", _on_cpu(0, "device_type"), also_in=_DIST),
    wrap(f"{_DIST}.fsdp.fully_sharded_data_parallel", "FullyShardedDataParallel.__init__", _fsdp),
    wrap("torch", f"{_DDP}.__init__", _ddp, "device use"),
    wrap("torch", f"{_DDP}._passing_sync_batchnorm_handle", api.constant(None)),
    wrap("torch", f"{_DDP}._check_comm_hook", _check_comm_hook),
    # A job that asks for flash attention turns off the one kernel that the CPU always has.
    wrap("torch._C", "_set_sdp_use_math", lambda real, is_enabled: real(True)),
    wrap("torch", "nn.SyncBatchNorm.forward", _plain_batch_norm),
    wrap("torch", "autocast.__init__", _autocast),
    wrap("torch", "amp.GradScaler.__init__", _on_cpu(1, "device")),
    wrap("torch", "Tensor.record_stream", lambda real, tensor, stream: context.use(tensor)),
    wrap("torch", "set_default_tensor_type", _default_tensor_type),
    Patch("torch", "devices in checkpoints", _patch_checkpoints),
    replace("torch", "Generator", _generator_class),
]
