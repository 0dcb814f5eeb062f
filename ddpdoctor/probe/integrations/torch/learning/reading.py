"""Look at the job's tensors without the stand-in, the forecast or autograd noticing."""

from __future__ import annotations

import contextlib
import math
import sys
from collections.abc import Iterator
from typing import Any

from ....introspect import values
from ..stand_in import marks

# On a storage: how many kernels have written to it. Those on `.data` leave the version as it is.
WRITES = "_ddpdoctor_writes"
_SAMPLED = 6
Stamp = tuple[int, int, int]


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    torch = sys.modules["torch"]
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        yield


def local(tensor: Any) -> Any:
    """This rank's part of a sharded one."""
    return getattr(tensor, "_local_tensor", tensor)


def is_readable(tensor: Any) -> bool:
    """Whether its values are real, and lie in its own memory."""
    torch = sys.modules["torch"]
    if not isinstance(tensor, torch.Tensor) or tensor.is_nested or tensor.is_quantized:
        return False
    is_plain = type(tensor).__torch_dispatch__ is torch._C._disabled_torch_dispatch_impl
    storage = marks.storage_of(tensor) if is_plain and not tensor.is_meta else None
    if storage is None or not (storage.nbytes() and tensor.numel()) or values.is_made_up(tensor):
        return False
    return not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())


def stamp(tensor: Any) -> Stamp | None:
    """It stays equal until the tensor is written or replaced, whatever its values."""
    if tensor is None:
        return None
    part = local(tensor)
    return tensor._cdata, part._version, getattr(marks.storage_of(part), WRITES, 0)


def is_zero(tensor: Any) -> bool:
    """False if in doubt."""
    return is_readable(local(tensor)) and not local(tensor).any()


def sample(tensor: Any) -> list[float]:
    """A few of its values; none where they cannot be read."""
    part = local(tensor)
    if not is_readable(part) or not part.is_floating_point():
        return []
    flat = part.detach().reshape(-1)
    picked = flat[:: len(flat) // _SAMPLED | 1][:_SAMPLED].tolist()
    return picked if all(map(math.isfinite, picked)) else []


def held_by(optimizer: Any) -> list[Any]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def rates_of(optimizer: Any) -> list[float]:
    """Empty for one that has none, or works it out for itself."""
    rates = [group.get("lr") for group in optimizer.param_groups]
    known = [float(r) for r in rates if values.number_type(r) or is_readable(r)]
    return known if len(known) == len(rates) and all(map(math.isfinite, known)) else []
