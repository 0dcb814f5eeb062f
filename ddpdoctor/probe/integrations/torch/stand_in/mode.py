"""The stand-in's function mode: every torch call runs on the CPU, and its results are marked."""

from __future__ import annotations

import contextlib
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.utils._device

from .....protocol.stacks import OWN_FOLDER
from ....core.patching import Call, wrap
from ....core.process import process
from ....devices.context import context, rule_error
from . import api, host, left_behind, marks, mixing

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
Tensor = torch.Tensor

# They read what a tensor knows of itself, and need no device context.
_DESCRIBING_NAMES = (
    "__get__ __set__ __len__ __hash__ size dim numel stride element_size storage_offset data_ptr "
    "is_contiguous is_floating_point is_complex is_conj is_neg is_shared untyped_storage storage "
    "nelement ndimension requires_grad_ register_hook __reduce_ex__ __dir__ is_inference "
    "_has_compatible_shallow_copy_type share_memory_"
)
# Their tensor arguments are sizes or values; without `device=`, the result is on the CPU.
_FACTORY_NAMES = "arange linspace logspace zeros ones empty full eye rand randn randint randperm"
_DESCRIBING, _FACTORIES = set(_DESCRIBING_NAMES.split()), set(_FACTORY_NAMES.split())
# Of other functions, such as an extension's, it is not known where their results are.
_TORCHS_MODULES = (
    None, "torch", "torch._tensor", "torch.functional", "torch.nn.functional", "torch._C._nn",
    "torch._C._linalg", "torch._C._fft", "torch._C._special",
)  # fmt: skip
_INDEXING = ("__getitem__", "__setitem__")
_CONVERTERS = ("tensor", "as_tensor", "asarray")
_LOW_PRECISION = (torch.float16, torch.bfloat16)
_NO_CPU_KERNEL = re.compile(r"not implemented for '(Half|BFloat16)'")
_MIXED_TYPES = re.compile(r"dtype|scalar type|should be the same")


class _Mode(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    # Mixed precision is slow on CPUs, so it is off. Once the job has asked for it, an operation
    # that autocast would have made to fit is repeated in float32.
    uses_autocast = False

    def __torch_function__(
        self, func: Call, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        special = _SPECIAL.get(func)
        if special is not None:
            return special(func, args, kwargs or {}, sys._getframe(1))
        if kwargs and ("device" in kwargs or "pin_memory" in kwargs):
            return _make(func, args, kwargs, sys._getframe(1))
        if not context.opened and process.is_worker:
            return func(*args, **(kwargs or {}))
        return _compute(func, args, kwargs or {})


_MODE = _Mode()


def note_autocast() -> None:
    _MODE.uses_autocast = True


def is_on() -> bool:
    return _MODE in torch.overrides._get_current_function_mode_stack()


def turn_on() -> None:
    """For this thread."""
    if not is_on():
        torch._C._push_on_torch_function_stack(_MODE)


def turn_off() -> None:
    stack = torch.overrides._get_current_function_mode_stack()
    for _ in stack:
        torch._C._pop_torch_function_stack()
    for other in stack:
        if other is not _MODE:
            torch._C._push_on_torch_function_stack(other)


@contextlib.contextmanager
def active() -> Iterator[None]:
    """torch suspends a mode while the mode handles a call, such as `backward`."""
    with contextlib.nullcontext() if is_on() else _MODE:
        yield


def tensors_in(items: Any) -> list[Any]:
    found = []
    for item in items:
        if isinstance(item, Tensor):
            found.append(item)
        elif isinstance(item, (list, tuple)) and item and isinstance(item[0], (Tensor, list)):
            found += tensors_in(item)
    return found


def _mark_of(tensor: Any) -> Any:
    return marks.read(marks.storage_of(tensor))


def _where(tensor: Any) -> Any:
    return _mark_of(tensor) or (mixing.CPU if host.origin_of(tensor) else None)


def _compute(func: Call, args: Args, kwargs: Kwargs) -> Any:
    """Mark a result with its inputs' device. In doubt it stays unmarked, which raises no alarm."""
    name = getattr(func, "__name__", "")
    if name in _DESCRIBING and name != "__get__":
        return func(*args, **kwargs)
    items = (*args, *kwargs.values()) if kwargs else args
    inputs = list(mixing.tensors_in(items)) if name in _INDEXING else tensors_in(items)
    storages = [marks.storage_of(tensor) for tensor in inputs]
    device = source = None
    is_mixed = False
    for tensor, storage in zip(inputs, storages):
        mark = marks.read(storage)
        is_mixed = is_mixed or mark is None or (device is not None and mark != device)
        if mark is not None and (source is None or not source.dim()):
            device, source = mark, tensor
    is_torchs = getattr(func, "__module__", None) in _TORCHS_MODULES
    if source is None:
        result = func(*args, **kwargs)
        if is_torchs:
            _note_on_host(result, inputs, storages)
        return result
    if name != "__get__":
        context.use(source)
    if is_mixed and is_torchs and host.is_trusted():
        _refuse_mixing(name, args, kwargs)
    result = _run(func, args, kwargs)
    if name in _FACTORIES or (name in _CONVERTERS and args and not isinstance(args[0], Tensor)):
        host.note(result, host.here())
    elif not is_mixed or _is_result_on_device(name, source, inputs):
        for output in tensors_in((result,)):
            storage = marks.storage_of(output)
            if marks.read(storage) is None and not any(storage is s for s in storages):
                marks.write(storage, device)
    return result


def _is_result_on_device(name: str, source: Any, inputs: list[Any]) -> bool:
    """Of a call that may take tensors from both sides."""
    if source is inputs[0]:
        return name != "grad"
    is_mere_number = not (source.dim() or source.is_floating_point())
    return not is_mere_number and not (inputs[0].dim() and host.origin_of(inputs[0]))


def _note_on_host(result: Any, inputs: list[Any], storages: list[Any]) -> None:
    outputs = tensors_in((result,))
    if not outputs:
        return
    origins = [marks.read_host(storage) for storage in storages]
    if all(origins) and all(map(host.is_plain, inputs)):
        for output in outputs:
            host.note(output, origins[0] if origins else host.here())


def _refuse_mixing(name: str, args: Args, kwargs: Kwargs) -> None:
    if (found := mixing.refusal(name, args, kwargs, _where)) is not None:
        odd, device = found
        raise left_behind.error(
            odd,
            "Expected all tensors to be on the same device, but found at least two devices, "
            f"{device} and {_where(odd)}! (in {name.strip('_')})",
        )


def _gradient(func: Call, args: Args, kwargs: Kwargs, caller: Any) -> Any:
    """A gradient is where its tensor is, whichever tensor autograd made it from."""
    gradient, owner = func(*args), marks.storage_of(args[0])
    if gradient is not None:
        marks.write(marks.storage_of(gradient), marks.read(owner))
        host.note(gradient, host.origin_of(args[0]))
    return gradient


def _attention(func: Call, args: Args, kwargs: Kwargs, caller: Any) -> Any:
    """DTensor cannot shard the CPU's fused kernel."""
    if not args or type(args[0]).__name__ != "DTensor":
        return _compute(func, args, kwargs)
    from torch.distributed.tensor.experimental import implicit_replication
    from torch.nn.attention import SDPBackend, sdpa_kernel

    with sdpa_kernel(SDPBackend.MATH), implicit_replication():  # that makes a plain mask
        return _compute(func, args, kwargs)


def _pack(func: Call, args: Args, kwargs: Kwargs, caller: Any) -> Any:
    """Packed sequences keep their lengths on the CPU."""
    device = _mark_of(args[1])
    if device is not None and func is torch._pack_padded_sequence:
        message = f"'lengths' argument should be a 1D CPU int64 tensor, but got 1D {device} tensor"
        raise rule_error(RuntimeError, message)
    data, lengths = func(*args, **kwargs)
    marks.write(marks.storage_of(data), _mark_of(args[0]))
    host.note(data, host.origin_of(args[0]))
    host.note(lengths, host.here())
    return data, lengths


def _run(func: Call, args: Args, kwargs: Kwargs) -> Any:
    try:
        return func(*args, **kwargs)
    except RuntimeError as error:
        is_autocast = _MODE.uses_autocast and _MIXED_TYPES.search(str(error))
        low = [t.dtype for t in tensors_in((*args, *kwargs.values())) if t.dtype in _LOW_PRECISION]
        is_in_place = getattr(func, "__name__", "").endswith("_")
        if not low or is_in_place or not (is_autocast or _NO_CPU_KERNEL.search(str(error))):
            raise
    result = func(*_widened(args), **{name: _widened(value) for name, value in kwargs.items()})
    is_float = isinstance(result, Tensor) and result.is_floating_point()
    return result.to(low[0]) if is_float and not is_autocast else result


def _widened(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_widened, value))
    return value.float() if isinstance(value, Tensor) and value.dtype in _LOW_PRECISION else value


def _placed(result: Any, source: Any, device: Any) -> Any:
    """Put what was made on the CPU onto `device`, or leave it there for None."""
    if not isinstance(result, Tensor) or _mark_of(result) == device:
        return result
    if marks.storage_of(result) is None:
        if isinstance(
            result, torch.nn.parameter.UninitializedTensorMixin
        ):  # it is later made where its `data` is
            marks.write(marks.storage_of(result.data), device)
        return result
    is_view = source is not None and (
        not isinstance(source, Tensor) or marks.storage_of(result) is marks.storage_of(source)
    )
    result = result.clone() if is_view else result
    marks.write(marks.storage_of(result), device)
    return result


def _left_on_host(result: Any, source: Any, is_certain: bool) -> Any:
    if isinstance(result, Tensor):
        is_tensor = isinstance(source, Tensor)
        origin = host.origin_of(source) if is_tensor else None
        if is_certain:
            host.note(result, origin or host.here())
        elif origin is not None:  # on real hardware it may have moved
            host.forget(result)
    return result


def _note_transfer(source: Any, device: Any) -> None:
    if isinstance(source, Tensor) and _mark_of(source) is not None:
        context.use(source)
    api.note_named(device)


def _make(func: Call, args: Args, kwargs: Kwargs, caller: Any) -> Any:
    """A call with `device=` or `pin_memory=`."""
    if kwargs.get("pin_memory"):
        context.use()
        kwargs = {**kwargs, "pin_memory": False}
    name = kwargs.get("device")
    if name is None:
        return _compute(func, args, kwargs)
    device = marks.named_by(name)
    source = args[0] if args else kwargs.get("data")
    _note_transfer(source, device)
    result = func(*args, **({**kwargs, "device": "cpu"} if device is not None else kwargs))
    shared = source if getattr(func, "__name__", "") in ("as_tensor", "asarray") else None
    result = _placed(result, shared, device)
    if device is None and getattr(func, "__module__", None) in _TORCHS_MODULES:
        return _left_on_host(result, shared, host.is_meant_by(name, is_torch(caller)))
    return result


def _to(func: Call, args: Args, kwargs: Kwargs, caller: Any) -> Any:
    tensor, *rest = args
    name = rest[0] if rest else kwargs.get("device", kwargs.get("other", kwargs.get("tensor")))
    if name is None or isinstance(name, (torch.dtype, type)):
        return _compute(func, args, kwargs)
    device = _mark_of(name) if isinstance(name, Tensor) else marks.named_by(name)
    _note_transfer(tensor, device)
    if device is not None and not isinstance(name, Tensor):
        rest, kwargs = (["cpu", *rest[1:]], kwargs) if rest else ([], {**kwargs, "device": "cpu"})
    result = _placed(func(tensor, *rest, **kwargs), tensor, device)
    if device is not None:
        return result
    if isinstance(name, Tensor):
        return _left_on_host(result, tensor, host.origin_of(name) is not None)
    return _left_on_host(result, tensor, host.is_meant_by(name, is_torch(caller)))


def move(tensor: Any, device: Any = None, non_blocking: bool = False, **options: Any) -> Any:
    """`Tensor.cuda`, or `Tensor.npu`."""
    return tensor.to(context.kind if device is None else device, **options)


def _cuda(func: Call, args: Args, kwargs: Kwargs, caller: Any) -> Any:
    if marks.named_by("cuda") is None:
        return func(*args, **kwargs)
    with active():
        return move(*args, **kwargs)


def _cpu(func: Call, args: Args, kwargs: Kwargs, caller: Any) -> Any:
    _note_transfer(args[0], None)
    return _left_on_host(_placed(func(*args, **kwargs), args[0], None), args[0], True)


def _type(func: Call, args: Args, kwargs: Kwargs, caller: Any) -> Any:
    tensor, wanted = args[0], args[1] if len(args) > 1 else kwargs.get("dtype")
    prefix = f"torch.{context.kind}."
    if wanted is None:
        is_shown = _mark_of(tensor) is not None and not is_torch(caller)
        _note_if_lost(tensor, caller, is_decision=False)
        return func(tensor).replace("torch.", prefix) if is_shown else func(tensor)
    if isinstance(wanted, torch.dtype):
        return _compute(func, args, kwargs)
    name = wanted if isinstance(wanted, str) else f"{wanted.__module__}.{wanted.__name__}"
    device = (_mark_of(tensor) or marks.named_by(context.kind)) if prefix in name else None
    _note_transfer(tensor, device)
    result = _placed(func(tensor, name.replace(prefix, "torch.")), tensor, device)
    # The name may be what `type()` said of a tensor that we lost track of.
    return result if device else _left_on_host(result, tensor, host.is_meant_by(name, False))


def _asker(caller: Any) -> Any:
    """Another mode may have passed the call on, or one of our wrappers."""
    while caller.f_back and (
        caller.f_code.co_name in ("__torch_function__", "handle_torch_function")
        or caller.f_code.co_filename.startswith(OWN_FOLDER)
    ):
        caller = caller.f_back
    return caller


def is_torch(caller: Any) -> bool:
    return marks.is_torch_file(_asker(caller).f_code.co_filename)


def _device(func: Call, args: Args, kwargs: Kwargs, caller: Any) -> Any:
    device = _mark_of(args[0])
    if device is not None:
        return marks.disguise(device) if is_torch(caller) else device
    if not args[0].is_cpu:
        return func(*args)
    _note_if_lost(args[0], caller, is_decision=False)
    return host.device(is_certain=host.origin_of(args[0]) is not None)


def _note_if_lost(tensor: Any, caller: Any, is_decision: bool) -> None:
    if context.initialised and _where(tensor) is None and tensor.is_cpu and not is_torch(caller):
        host.note_question(_asker(caller), is_decision)


def _answering(answer: Callable[[Any], Any]) -> Call:
    def query(func: Call, args: Args, kwargs: Kwargs, caller: Any) -> Any:
        device = _mark_of(args[0])
        _note_if_lost(args[0], caller, is_decision=True)
        return func(*args) if device is None or is_torch(caller) else answer(device)

    return query


def _numpy(func: Call, args: Args, kwargs: Kwargs, caller: Any) -> Any:
    device = _mark_of(args[0])
    if device is None:
        return func(*args, **kwargs)
    if kwargs.get("force") or (func is Tensor.numpy and is_torch(caller)):
        context.use(args[0])
        return func(*args, **kwargs).copy()
    raise rule_error(
        TypeError,
        f"can't convert {device} device type tensor to numpy. Use Tensor.cpu() to copy the "
        "tensor to host memory first.",
    )


def _pin(func: Call, args: Args, kwargs: Kwargs, caller: Any) -> Any:
    if _mark_of(args[0]) is not None:
        name = args[0].type().replace("torch.", f"torch.{context.kind}.")
        message = f"cannot pin '{name}' only dense CPU tensors can be pinned"
        raise rule_error(RuntimeError, message)
    context.use()
    return _left_on_host(args[0].clone(), args[0], True)


def _parsing(func: Call, args: Args, kwargs: Kwargs, caller: Any) -> Any:
    """`torch.device(0)` and `Module.to(0)` ask torch which accelerator a bare number means."""
    if args and type(args[0]) is int:
        args = (f"{context.kind}:{args[0]}", *args[1:])
    elif type(kwargs.get("device")) is int:
        kwargs = {**kwargs, "device": f"{context.kind}:{kwargs['device']}"}
    parsed = func(*args, **kwargs)
    # These make a new object of the device, and we know some only by their identity.
    name = args[0] if args else kwargs.get("device")
    is_known = host.is_answer(name) or marks.is_disguise(name)
    if func is torch.device:
        return name if is_known and len(args) == 1 else parsed
    if parsed[0] is None or parsed[0].type != "cpu":
        return parsed
    if isinstance(name, Tensor):
        return (_mark_of(name) or host.device(host.origin_of(name) is not None), *parsed[1:])
    return (name if is_known else host.device(host.is_meant_by(name, False)), *parsed[1:])


_SPECIAL: dict[Any, Call] = {
    Tensor.to: _to,
    Tensor.type_as: _to,
    Tensor.cuda: _cuda,
    Tensor.cpu: _cpu,
    Tensor.type: _type,
    Tensor.device.__get__: _device,
    Tensor.is_cuda.__get__: _answering(lambda device: marks.named_by("cuda") is not None),
    Tensor.is_cpu.__get__: _answering(lambda device: False),
    Tensor.get_device: _answering(lambda device: device.index),
    Tensor.grad.__get__: _gradient,
    torch._pack_padded_sequence: _pack,
    torch._pad_packed_sequence: _pack,
    torch.nn.functional.scaled_dot_product_attention: _attention,
    Tensor.numpy: _numpy,
    Tensor.__array__: _numpy,
    Tensor.pin_memory: _pin,
    torch.device: _parsing,
    torch._C._nn._parse_to: _parsing,
}


def _with_mode(real: Call, *args: Any, **kwargs: Any) -> Any:
    with active():
        return real(*args, **kwargs)


def _default_device(real: Call, self: Any, func: Call, types: Any, *rest: Any) -> Any:
    """`set_default_device` is a mode below ours, and would add its device after we had looked."""
    args, kwargs = (*rest, None, None)[:2]
    is_constructor = func in torch.utils._device._device_constructors()
    if is_constructor and (kwargs or {}).get("device") is None:
        return _make(func, args or (), {**(kwargs or {}), "device": self.device}, sys._getframe())
    return real(self, func, types, *rest)


PATCHES = [
    # Modes are per thread, and the backward pass may run in another.
    wrap("torch", "autograd._engine_run_backward", _with_mode),
    wrap("threading", "Thread._bootstrap_inner", _with_mode),
    wrap("torch.utils._device", "DeviceContext.__torch_function__", _default_device),
]
