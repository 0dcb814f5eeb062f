"""Pack a sample or a batch for the process that forked the scanner."""

from __future__ import annotations

import io
import pickle
from typing import Any

from ..introspect import value_types, values


class _Packer(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        known = value_types.array_type(value)
        if known is not None and known.device_of(value) is not None:
            raise pickle.PicklingError("it would not arrive on its device")
        compact = value if known is None else known.compact(value)
        return (
            NotImplemented if compact is value else compact.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        )


def pack(value: Any) -> bytes:
    file = io.BytesIO()
    with values.unobserved():
        _Packer(file, pickle.HIGHEST_PROTOCOL).dump(value)
    return file.getvalue()


def size_of(value: Any) -> int:
    """The bytes of its arrays."""
    with values.unobserved():
        return sum(values.byte_size(leaf) for _, leaf in values.leaves(value))
