"""Write a safetensors file with holes in the place of hollow tensors. Any reader takes it."""

from __future__ import annotations

import json
import struct
from typing import Any

from ....core.patching import Call
from ....introspect import values
from ..dispatch.operators import is_heavy
from ..stand_in import marks
from . import storages

_LENGTH = struct.Struct("<Q")


def _is_hollow(tensor: Any) -> bool:
    is_marked = storages.state_of(marks.storage_of(tensor)) == storages.HOLLOW
    return is_marked and is_heavy(tensor) and tensor.is_contiguous()


def save(real: Call, tensors: Any, filename: Any, *args: Any, **kwargs: Any) -> None:
    """The library writes one element of each, so that it makes its own checks and header."""
    with values.unobserved():
        given = tensors.items() if isinstance(tensors, dict) else ()
        hollow = {name: tensor for name, tensor in given if _is_hollow(tensor)}
        heads = {name: tensor.view(-1)[:1] for name, tensor in hollow.items()}
    real({**tensors, **heads} if hollow else tensors, filename, *args, **kwargs)
    if hollow:
        _widen(filename, hollow)


def _widen(filename: Any, hollow: dict[str, Any]) -> None:
    with open(filename, "r+b") as file:
        header = json.loads(file.read(*_LENGTH.unpack(file.read(_LENGTH.size))))
        data, end, pieces = file.read(), 0, []
        entries = [pair for pair in header.items() if pair[0] != "__metadata__"]
        for name, entry in sorted(entries, key=lambda pair: pair[1]["data_offsets"]):
            content = data[slice(*entry["data_offsets"])]
            size = len(content)
            if name in hollow:
                entry["shape"], size = list(hollow[name].shape), size * hollow[name].numel()
            pieces.append((end, content))
            entry["data_offsets"], end = [end, end + size], end + size
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % _LENGTH.size)
        file.seek(0)
        file.truncate()
        start = file.write(_LENGTH.pack(len(text)) + text)
        for offset, content in pieces:
            file.seek(start + offset)
            file.write(content)
        file.truncate(start + end)
