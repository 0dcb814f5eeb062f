"""Run an operation on the CPU, and work out where its result would be."""

from __future__ import annotations

import contextlib
import re
from typing import Any

import torch

from ....core.patching import Call
from ....devices.context import context, rule_error
from ..dispatch import doing
from ..dispatch.low_precision import LOW, converted
from . import autocast, host, left_behind, marks, mixing

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
Tensor = torch.Tensor

# They read what a tensor knows of itself, and need no device context.
_DESCRIBING_NAMES = (
    "__set__ __len__ __hash__ size dim numel stride element_size storage_offset data_ptr "
    "is_contiguous is_floating_point is_complex is_conj is_neg is_shared untyped_storage storage "
    "nelement ndimension requires_grad_ register_hook __reduce_ex__ __dir__ is_inference "
    "_has_compatible_shallow_copy_type share_memory_"
)
# Their tensor arguments are sizes or values; without `device=`, the result is on the CPU.
_FACTORY_NAMES = "arange linspace logspace zeros ones empty full eye rand randn randint randperm"
_DESCRIBING, _FACTORIES = set(_DESCRIBING_NAMES.split()), set(_FACTORY_NAMES.split())
# Of other functions, such as an extension's, it is not known where their results are.
TORCHS_MODULES = (
    None, "torch", "torch._tensor", "torch.functional", "torch.nn.functional", "torch._C._nn",
    "torch._C._linalg", "torch._C._fft", "torch._C._special",
)  # fmt: skip
_INDEXING = ("__getitem__", "__setitem__")
_CONVERTERS = ("tensor", "as_tensor", "asarray")
_NO_CPU_KERNEL = re.compile(r"not implemented for '(Half|BFloat16)'|primitive descriptor")
_MIXED_TYPES = re.compile(r"dtype|scalar type|should be the same")


def tensors_in(items: Any) -> list[Any]:
    """Unlike `mixing.tensors_in`, it judges a list by its first item, as it runs for every call."""
    found = []
    for item in items:
        if isinstance(item, Tensor):
            found.append(item)
        elif isinstance(item, (list, tuple)) and item and isinstance(item[0], (Tensor, list)):
            found += tensors_in(item)
    return found


def mark_of(tensor: Any) -> Any:
    return marks.read(marks.storage_of(tensor))


def where(tensor: Any) -> Any:
    return mark_of(tensor) or (mixing.CPU if host.origin_of(tensor) else None)


def compute(func: Call, args: Args, kwargs: Kwargs) -> Any:
    """Mark a result with its inputs' device. In doubt it stays unmarked, which raises no alarm."""
    name = getattr(func, "__name__", "")
    if name in _DESCRIBING:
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
    is_torchs = getattr(func, "__module__", None) in TORCHS_MODULES
    if source is None:
        # The job's autocast is for the device, and leaves the host's tensors alone.
        is_spared = autocast.is_for_device() and inputs and all(map(marks.read_host, storages))
        with autocast.turned_off() if is_spared else contextlib.nullcontext():
            result = func(*args, **kwargs)
        if is_torchs:
            _note_on_host(result, inputs, storages)
        return result
    if name != "__get__":
        context.use(source)
    if is_mixed and is_torchs and host.is_trusted():
        _refuse_mixing(name, args, kwargs)
    before = doing.now.place(True)
    try:
        result = _run(func, name, args, kwargs)
    finally:
        doing.now.place(before)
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
    if (found := mixing.refusal(name, args, kwargs, where)) is not None:
        odd, device = found
        raise left_behind.error(
            odd,
            "Expected all tensors to be on the same device, but found at least two devices, "
            f"{device} and {where(odd)}! (in {name.strip('_')})",
        )


def gradient(func: Call, args: Args, kwargs: Kwargs, caller: Any) -> Any:
    """A gradient is where its tensor is, whichever tensor autograd made it from."""
    gradient, owner = func(*args), marks.storage_of(args[0])
    if gradient is not None:
        marks.write(marks.storage_of(gradient), marks.read(owner))
        host.note(gradient, host.origin_of(args[0]))
    return gradient


def histogram(func: Call, args: Args, kwargs: Kwargs, caller: Any) -> Any:
    """CUDA's takes integers too, and mixtures of experts count their tokens with it."""
    if not args or args[0].is_floating_point() or mark_of(args[0]) is None:
        return compute(func, args, kwargs)
    counts = func(args[0].double(), *args[1:], **kwargs).to(args[0].dtype)
    marks.write(marks.storage_of(counts), mark_of(args[0]))
    return counts


def pack(func: Call, args: Args, kwargs: Kwargs, caller: Any) -> Any:
    """Packed sequences keep their lengths on the CPU."""
    device = mark_of(args[1])
    if device is not None and func is torch._pack_padded_sequence:
        message = f"'lengths' argument should be a 1D CPU int64 tensor, but got 1D {device} tensor"
        raise rule_error(RuntimeError, message)
    data, lengths = func(*args, **kwargs)
    marks.write(marks.storage_of(data), mark_of(args[0]))
    host.note(data, host.origin_of(args[0]))
    host.note(lengths, host.here())
    return data, lengths


def _run(func: Call, name: str, args: Args, kwargs: Kwargs) -> Any:
    """What the CPU's autocast, or its kernels, cannot do in half precision is done in float32."""
    is_autocast = autocast.is_on()
    try:
        return func(*(autocast.as_on_device(name, args, kwargs) if is_autocast else args), **kwargs)
    except RuntimeError as error:
        is_mixed = is_autocast and _MIXED_TYPES.search(str(error))
        low = [t.dtype for t in tensors_in((*args, *kwargs.values())) if t.dtype in LOW]
        is_lacking = _NO_CPU_KERNEL.search(str(error)) and (low or is_autocast)
        if name.endswith("_") or not (is_mixed or is_lacking):
            raise
    with autocast.turned_off():
        result = func(*converted(args, LOW, torch.float32), **converted(kwargs, LOW, torch.float32))
    is_float = isinstance(result, Tensor) and result.is_floating_point()
    return result.to(low[0]) if is_float and not is_autocast else result
