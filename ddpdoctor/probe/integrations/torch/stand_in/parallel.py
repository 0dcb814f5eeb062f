"""Process groups and parallel wrappers on the stand-in: gloo in NCCL's place, with NCCL's rules."""

from __future__ import annotations

import functools
import inspect
import os
import sys
from typing import Any

import torch

from ....core import patching
from ....core.patching import Call, Patch, replace, wrap
from ....devices.context import context, rule_error
from ....introspect import values
from .. import backends
from . import api, arrivals, computing, gloo_gaps, host, left_behind, marks, questions

_DIST, _C10D, _MESH = (f"torch.distributed{n}" for n in ("", ".distributed_c10d", ".device_mesh"))
_DDP = "nn.parallel.DistributedDataParallel"
_OF_TENSORS = (
    "all_reduce broadcast reduce gather scatter all_gather reduce_scatter all_to_all "
    f"all_to_all_single send recv isend irecv {gloo_gaps.INTO_ONE_TENSOR}"
)
_OF_OBJECTS = "all_gather_object gather_object broadcast_object_list scatter_object_list"
_NO_CPU_BACKEND = "No backend type associated with device type cpu"
# Where a wrapper keeps the device that it moves its inputs to.
_INPUTS_GO_TO = "_stand_in_input_device"


def _with_group(prepare: Call) -> Call:
    """`prepare` may refuse or change the arguments, and is told whether torch itself calls."""

    def adapt(original: Call) -> Call:
        signature = inspect.signature(original)

        def call(real: Call, /, *args: Any, **kwargs: Any) -> Any:
            try:
                bound = signature.bind(*args, **kwargs)
            except TypeError:  # torch words a wrong call itself
                return real(*args, **kwargs)
            if torch.distributed.is_initialized():
                prepare(bound.arguments, questions.is_torch(sys._getframe()))
            return real(*bound.args, **bound.kwargs)

        return patching.wrapping(original, call)

    return adapt


def _refuse_cpu_tensors(arguments: dict[str, Any], is_from_torch: bool) -> None:
    if is_from_torch or backends.serves_cpu(arguments.get("group")) or not host.is_trusted():
        return
    with values.unobserved():
        tensors = computing.tensors_in(arguments.values())
        on_cpu = next((tensor for tensor in tensors if host.origin_of(tensor)), None)
    if on_cpu is not None:
        raise left_behind.error(on_cpu, _NO_CPU_BACKEND)


def _refuse_monitoring(arguments: dict[str, Any], is_from_torch: bool) -> None:
    if not is_from_torch and not backends.serves_cpu(arguments.get("group")):
        raise rule_error(ValueError, "monitored_barrier is only implemented for GLOO backend.")


def _route_objects(arguments: dict[str, Any], is_from_torch: bool) -> None:
    arguments["group"] = backends.for_objects(arguments.get("group"))
    if marks.named_by(arguments.get("device")) is not None:
        arguments["device"] = torch.device("cpu")


def _async_save(real: Call, /, *args: Any, **kwargs: Any) -> Any:
    if torch.distributed.is_initialized() and not backends.serves_cpu(kwargs.get("process_group")):
        message = (
            "A CPU backend must be enabled for async save; try initializing process group with "
            "'cpu:gloo,cuda:nccl'"
        )
        raise rule_error(AssertionError, message)
    return real(*args, **kwargs)


def _barrier(real: Call, *args: Any, device_ids: Any = None, **kwargs: Any) -> Any:
    if device_ids:
        context.bind()
        api.note_named(device_ids[0])
    return real(*args[:2], **kwargs)


def _mesh_on_cpu(position: int) -> Call:
    substitute = api.on_cpu(position, "device_type")

    def call(real: Call, *args: Any, **kwargs: Any) -> Any:
        # The job may read the mesh's `device_type` back, and torch's own default is "cpu" here.
        host.note_substitute()
        if marks.named_by(args[position] if args[position:] else kwargs.get("device_type")) is None:
            return real(*args, **kwargs)
        mesh = substitute(real, *args, **kwargs)
        # A mesh chooses the rank's device, if the job has not used one yet.
        if not context.initialised or torch.__version__ < (2, 8):
            by_turns = torch.distributed.get_rank() % max(1, api.device_count())
            api.set_device(int(dict(os.environ).get("LOCAL_RANK", by_turns)))
        return mesh

    return call


def _offer_backends(c10d: Any) -> None:
    torch.distributed.is_nccl_available = api.not_for_torch(False, lambda: context.kind == "cuda")
    torch.distributed.is_hccl_available = api.not_for_torch(False, lambda: context.kind == "npu")
    torch.cuda.nccl.version = api.constant((2, 27, 0))


def _take_over(module: Any) -> None:
    """The wrapper would move the module, or keep it on the CPU and compute on the device."""
    with values.unobserved():
        for tensor in (*module.parameters(), *module.buffers()):
            if host.origin_of(tensor):
                marks.write(marks.storage_of(tensor), marks.named_by(context.kind))


def _disguised_device(*unused: Any) -> Any:
    """With it, what FSDP gathers is known to be on the device, and what it offloads is not."""
    return marks.disguise(marks.named_by(context.kind))


def _fsdp(real: Call, self: Any, module: Any, *args: Any, **kwargs: Any) -> None:
    host.note_substitute()
    options = {**kwargs, "device_id": _disguised_device(), "sync_module_states": False}
    real(self, module, *args, **options)


def _fsdp_shard(real: Call, state: Any, module: Any, /, *args: Any, **kwargs: Any) -> Any:
    """One layer at a time, after those inside it, so the whole model is never on the device."""
    _take_over(module)
    return real(state, module, *args, **kwargs)


def _fsdp_forward(real: Call, self: Any, /, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = arrivals.moved((args, kwargs), marks.named_by(context.kind))
    return real(self, *args, **kwargs)


def _sharded_init(real: Call, self: Any, modules: Any, *args: Any, **kwargs: Any) -> Any:
    for module in modules:
        _take_over(module)
    return real(self, modules, *args, **kwargs)


def _sharded_forward(real: Call, self: Any, module: Any, args: Any, kwargs: Any) -> Any:
    if self._state_ctx.iter_forward_root is None:
        args, kwargs = arrivals.moved((args, kwargs), marks.named_by(context.kind))
    return real(self, module, args, kwargs)


def _ddp(real: Call, self: Any, module: Any, *args: Any, **kwargs: Any) -> None:
    names = ("device_ids", "output_device", "dim", "broadcast_buffers", "init_sync")
    kwargs.update(zip(names, args))
    devices = kwargs.get("device_ids") or ()
    target = api.note_named(devices[0]) if devices else None
    ignored = getattr(module, "_ddp_params_and_buffers_to_ignore", ())
    with values.unobserved():
        weights = {name: p for name, p in module.named_parameters() if name not in ignored}
        on_cpu = next((name for name, weight in weights.items() if host.origin_of(weight)), None)
        is_mixed = any(map(marks.device_of, weights.values()))
    is_for_nccl = torch.distributed.is_initialized() and not backends.serves_cpu(
        kwargs.get("process_group")
    )
    if on_cpu is not None and host.is_trusted() and (target or is_mixed or is_for_nccl):
        message = "DistributedDataParallel got a module with parameters on the CPU: "
        message += "it must be on the device" if target or is_mixed else _NO_CPU_BACKEND
        cls = ValueError if target or is_mixed else RuntimeError
        raise left_behind.error(weights[on_cpu], message, cls, f"{type(module).__name__}.{on_cpu}")
    real(self, module, **{**kwargs, "device_ids": None, "output_device": None})
    setattr(self, _INPUTS_GO_TO, target)


def _moving_inputs(real: Call, self: Any, /, *args: Any, **kwargs: Any) -> Any:
    if (device := getattr(self, _INPUTS_GO_TO, None)) is not None:
        args, kwargs = arrivals.moved((args, kwargs), device)
    return real(self, *args, **kwargs)


def _data_parallel(real: Call, self: Any, module: Any, *args: Any, **kwargs: Any) -> None:
    """With one device it moves the module there; how many the real job has is not known."""
    real(self, module, *args, **kwargs)
    devices = (args[0] if args else kwargs.get("device_ids")) or range(api.device_count())
    if len(devices):
        setattr(self, _INPUTS_GO_TO, marks.named_by(devices[0]))
        if not any(map(marks.device_of, module.parameters())):
            module.to(marks.named_by(devices[0]))


def _check_comm_hook(real: Call, self: Any, hook: Any) -> None:
    """Torch's own bfloat16 hooks ask for NCCL's version."""
    if not getattr(hook, "__name__", "").startswith("bf16_compress"):
        real(self, hook)


def _plain_batch_norm(real: Call, self: Any, batch: Any) -> Any:
    if batch.numel() > batch.shape[1] or not self.training:
        return torch.nn.modules.batchnorm._BatchNorm.forward(self, batch)
    # One value for each channel would be enough together with the other ranks'.
    return torch.nn.modules.batchnorm._BatchNorm.forward(self, torch.cat([batch, batch]))[:1]


_collective = functools.partial(replace, _C10D, also_in=_DIST)
_FSDP = f"{_DIST}.fsdp.fully_sharded_data_parallel"
_SHARDED = f"{_DIST}.fsdp._fully_shard._fsdp_state"
PATCHES = [
    wrap(_C10D, "barrier", _barrier, also_in=_DIST),
    *gloo_gaps.PATCHES,
    *(_collective(name, _with_group(_refuse_cpu_tensors)) for name in _OF_TENSORS.split()),
    *(_collective(name, _with_group(_route_objects)) for name in _OF_OBJECTS.split()),
    _collective("monitored_barrier", _with_group(_refuse_monitoring)),
    wrap(f"{_DIST}.checkpoint.state_dict_saver", "async_save", _async_save),
    Patch(_C10D, "the backends that torch.distributed offers", _offer_backends),
    wrap(_MESH, "DeviceMesh.__init__", _mesh_on_cpu(1)),
    wrap(_MESH, "init_device_mesh", _mesh_on_cpu(0), also_in=_DIST),
    wrap(_FSDP, "FullyShardedDataParallel.__init__", _fsdp),
    wrap(_FSDP, "_init_param_handle_from_module", _fsdp_shard),
    wrap(_FSDP, "FullyShardedDataParallel.forward", _fsdp_forward),
    wrap(f"{_DIST}.fsdp._fully_shard._fsdp_init", "_get_device_from_mesh", _disguised_device),
    wrap(_SHARDED, "FSDPState.init", _sharded_init),
    wrap(_SHARDED, "FSDPState._root_pre_forward", _sharded_forward),
    wrap("torch", f"{_DDP}.__init__", _ddp, "device use"),
    wrap("torch", f"{_DDP}._run_ddp_forward", _moving_inputs),
    wrap("torch", f"{_DDP}._passing_sync_batchnorm_handle", api.constant(None)),
    wrap("torch", f"{_DDP}._check_comm_hook", _check_comm_hook),
    wrap("torch", "nn.DataParallel.__init__", _data_parallel),
    wrap("torch", "nn.DataParallel.forward", _moving_inputs),
    wrap("torch", "nn.SyncBatchNorm.forward", _plain_batch_norm),
]
