"""Tensors that come to be on the CPU, or on a device, without a call that the mode sees."""

from __future__ import annotations

import contextlib
from typing import Any

import torch

from ....core.patching import Call, Patch, wrap
from ....core.process import process
from ....introspect import values
from . import api, host, marks

_MOST_LEAVES = 5000


def _note_all(value: Any, how: str) -> None:
    with values.unobserved(), contextlib.suppress(Exception):  # it may be of any class
        origin = host.here(how)
        for _, leaf in values.leaves(value, limit=_MOST_LEAVES):
            if host.is_plain(leaf):
                host.forget(leaf)  # where a dataset made it is of no help
                host.note(leaf, origin._replace())  # a copy, as tensors are told apart by it


def _next_batch(real: Call, iterator: Any) -> Any:
    batch = real(iterator)
    if not process.is_worker:
        _note_all(batch, "delivered")
    return batch


def _from_numpy(real: Call, array: Any) -> Any:
    tensor = real(array)
    if not process.is_worker:
        with values.unobserved():
            host.note(tensor, host.here())
    return tensor


def _load(real: Call, *args: Any, **kwargs: Any) -> Any:
    loaded, where = real(*args, **kwargs), args[1] if len(args) > 1 else kwargs.get("map_location")
    if str(where) == "cpu" and host.is_meant_by(where, is_from_torch=False):
        _note_all(loaded, "loaded")
    return loaded


def _note_constructed(tensor: Any, arguments: tuple[Any, ...]) -> None:
    """`torch.Tensor(3)` and `torch.LongTensor([1])` copy what they get, unless it is a tensor."""
    is_view = any(isinstance(a, torch.Tensor) or torch.is_storage(a) for a in arguments)
    if not (is_view or process.is_worker or api.is_default_device()):
        with values.unobserved():
            host.note(tensor, host.here())


def _typed(real: Any) -> type:
    name = real.__name__

    class Meta(type):
        __name__ = name

        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            tensor = real(*args, **kwargs)
            _note_constructed(tensor, args)
            return tensor

        def __instancecheck__(cls, value: Any) -> bool:
            return isinstance(value, real)

        def __getattr__(cls, attribute: str) -> Any:
            return getattr(real, attribute)

    # Native code reads a tensor type by the name that it was made with.
    return Meta(f"torch.{name}", (), {"__module__": "torch", "__qualname__": name})


def _watch_constructors(module: Any) -> None:
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        if type(self) is torch.Tensor and args:
            _note_constructed(self, args)

    torch.Tensor.__init__ = __init__
    for name in api.TENSOR_TYPES:
        setattr(torch, name, _typed(getattr(torch, name)))


def moved(inputs: Any, device: Any) -> Any:
    """What a parallel wrapper does with the arguments of its forward pass."""
    from torch.distributed.utils import _apply_to_tensors

    needs_it = [False]

    def move(tensor: Any) -> Any:
        is_there = marks.device_of(tensor) == device or not host.is_plain(tensor)
        needs_it[0] |= not is_there
        return tensor if is_there else tensor.to(device)

    # That rebuilds the containers, so the job keeps its own where nothing has to move.
    result = _apply_to_tensors(move, inputs)
    return result if needs_it[0] else inputs


PATCHES = [
    wrap("torch.utils.data.dataloader", "_BaseDataLoaderIter.__next__", _next_batch),
    wrap("torch", "from_numpy", _from_numpy),
    wrap("torch", "load", _load, also_in="torch.serialization"),
    Patch("torch", "the constructors of tensor types", _watch_constructors),
]
