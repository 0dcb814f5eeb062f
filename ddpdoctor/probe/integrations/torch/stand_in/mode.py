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
from ....devices.context import context, rule_error
from . import marks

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
            return _make(func, args, kwargs)
        if not context.opened:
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


def _tensors_in(items: Any) -> list[Any]:
    found = []
    for item in items:
        if isinstance(item, Tensor):
            found.append(item)
        elif isinstance(item, (list, tuple)) and item and isinstance(item[0], (Tensor, list)):
            found += _tensors_in(item)
    return found


def _mark_of(tensor: Any) -> Any:
    return marks.read(marks.storage_of(tensor))


def _compute(func: Call, args: Args, kwargs: Kwargs) -> Any:
    """Mark a result with its inputs' device. In doubt it stays unmarked, which raises no alarm."""
    inputs = _tensors_in((*args, *kwargs.values()) if kwargs else args)
    storages = [marks.storage_of(tensor) for tensor in inputs]
    device = source = None
    for tensor, storage in zip(inputs, storages):
        if marks.read(storage) is not None and (source is None or not source.dim()):
            device, source = marks.read(storage), tensor
    if source is None:
        return func(*args, **kwargs)
    name = getattr(func, "__name__", "")
    if name not in _DESCRIBING:
        context.use(source)
    result = _run(func, args, kwargs)
    is_mere_number = source is not inputs[0] and not (source.dim() or source.is_floating_point())
    is_copied_to_cpu = name in _CONVERTERS and not isinstance(args[0] if args else None, Tensor)
    if not (name in _FACTORIES or is_mere_number or is_copied_to_cpu):
        for output in _tensors_in((result,)):
            storage = marks.storage_of(output)
            if marks.read(storage) is None and not any(storage is s for s in storages):
                marks.write(storage, device)
    return result


def _run(func: Call, args: Args, kwargs: Kwargs) -> Any:
    try:
        return func(*args, **kwargs)
    except RuntimeError as error:
        is_autocast = _MODE.uses_autocast and _MIXED_TYPES.search(str(error))
        low = [t.dtype for t in _tensors_in((*args, *kwargs.values())) if t.dtype in _LOW_PRECISION]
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
        return result
    is_view = source is not None and (
        not isinstance(source, Tensor) or marks.storage_of(result) is marks.storage_of(source)
    )
    result = result.clone() if is_view else result
    marks.write(marks.storage_of(result), device)
    return result


def _note_transfer(source: Any, device: Any) -> None:
    if isinstance(source, Tensor) and _mark_of(source) is not None:
        context.use(source)
    elif device is not None:
        context.use()
        context.note_index(device.index, is_explicit=False)


def _make(func: Call, args: Args, kwargs: Kwargs) -> Any:
    """A call with `device=` or `pin_memory=`."""
    if kwargs.get("pin_memory"):
        context.use()
        kwargs = {**kwargs, "pin_memory": False}
    if kwargs.get("device") is None:
        return _compute(func, args, kwargs)
    device = marks.named_by(kwargs["device"])
    source = args[0] if args else kwargs.get("data")
    _note_transfer(source, device)
    result = func(*args, **({**kwargs, "device": "cpu"} if device is not None else kwargs))
    may_share = getattr(func, "__name__", "") in ("as_tensor", "asarray")
    return _placed(result, source if may_share else None, device)


def _to(func: Call, args: Args, kwargs: Kwargs, caller: Any) -> Any:
    tensor, *rest = args
    name = rest[0] if rest else kwargs.get("device", kwargs.get("other", kwargs.get("tensor")))
    if name is None or isinstance(name, (torch.dtype, type)):
        return _compute(func, args, kwargs)
    device = _mark_of(name) if isinstance(name, Tensor) else marks.named_by(name)
    _note_transfer(tensor, device)
    if device is not None and not isinstance(name, Tensor):
        rest, kwargs = (["cpu", *rest[1:]], kwargs) if rest else ([], {**kwargs, "device": "cpu"})
    return _placed(func(tensor, *rest, **kwargs), tensor, device)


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
    return _placed(func(*args, **kwargs), args[0], None)


def _type(func: Call, args: Args, kwargs: Kwargs, caller: Any) -> Any:
    tensor, wanted = args[0], args[1] if len(args) > 1 else kwargs.get("dtype")
    prefix = f"torch.{context.kind}."
    if wanted is None:
        is_shown = _mark_of(tensor) is not None and not _is_torch(caller)
        return func(tensor).replace("torch.", prefix) if is_shown else func(tensor)
    if isinstance(wanted, torch.dtype):
        return _compute(func, args, kwargs)
    name = wanted if isinstance(wanted, str) else f"{wanted.__module__}.{wanted.__name__}"
    device = (_mark_of(tensor) or marks.named_by(context.kind)) if prefix in name else None
    _note_transfer(tensor, device)
    return _placed(func(tensor, name.replace(prefix, "torch.")), tensor, device)


def _is_torch(caller: Any) -> bool:
    # Another mode may have passed the call on.
    while caller.f_code.co_name == "__torch_function__":
        caller = caller.f_back
        while caller.f_code.co_filename.startswith(OWN_FOLDER):
            caller = caller.f_back
    return marks.is_torch_file(caller.f_code.co_filename)


def _device(func: Call, args: Args, kwargs: Kwargs, caller: Any) -> Any:
    device = _mark_of(args[0])
    if device is None:
        return func(*args)
    return marks.disguise(device) if _is_torch(caller) else device


def _answering(answer: Callable[[Any], Any]) -> Call:
    def query(func: Call, args: Args, kwargs: Kwargs, caller: Any) -> Any:
        device = _mark_of(args[0])
        return func(*args) if device is None or _is_torch(caller) else answer(device)

    return query


def _numpy(func: Call, args: Args, kwargs: Kwargs, caller: Any) -> Any:
    device = _mark_of(args[0])
    if device is None:
        return func(*args, **kwargs)
    if kwargs.get("force") or (func is Tensor.numpy and _is_torch(caller)):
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
    return args[0].clone()


def _parsing(func: Call, args: Args, kwargs: Kwargs, caller: Any) -> Any:
    """`torch.device(0)` and `Module.to(0)` ask torch which accelerator a bare number means."""
    if args and type(args[0]) is int:
        args = (f"{context.kind}:{args[0]}", *args[1:])
    elif type(kwargs.get("device")) is int:
        kwargs = {**kwargs, "device": f"{context.kind}:{kwargs['device']}"}
    return func(*args, **kwargs)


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
        return _make(func, args or (), {**(kwargs or {}), "device": self.device})
    return real(self, func, types, *rest)


PATCHES = [
    # Modes are per thread, and the backward pass may run in another.
    wrap("torch", "autograd._engine_run_backward", _with_mode),
    wrap("threading", "Thread._bootstrap_inner", _with_mode),
    wrap("torch.utils._device", "DeviceContext.__torch_function__", _default_device),
]
