"""torch's tensors and random generators, as the probe looks at them."""

from __future__ import annotations

import math
import sys
import zlib
from collections.abc import Sequence
from typing import Any

from ....evidence.job import CulpritKind
from ....evidence.measures import HoldingKind
from ...core.process import process
from ...introspect import values
from ...introspect.value_types import ArrayType, Summary
from ...loaders.generators import GeneratorType
from .stand_in import marks


def is_tensor(value: Any) -> bool:
    return issubclass(type(value), getattr(sys.modules.get("torch"), "Tensor", ()))


class Tensor(ArrayType):
    module, name = "torch", "Tensor"

    def byte_size(self, array: Any) -> int:
        return int(array.numel() * array.element_size())

    def content(self, array: Any, stride: int) -> bytes:
        import ctypes

        picked = array.detach().reshape(-1)[::stride] if stride > 1 else array
        picked = picked.cpu().contiguous()
        return ctypes.string_at(picked.data_ptr(), self.byte_size(picked))

    def mean(self, array: Any) -> float:
        return float(array.detach().float().mean())

    def summarise(self, array: Any) -> Summary:
        if array.is_nested or array.is_sparse or array.is_meta:
            return Summary("Tensor", array.dtype, None, False)
        is_suspect = False
        if array.is_floating_point():
            summed = array if array.element_size() > 1 else array.float()
            is_suspect = not math.isfinite(summed.sum().item())
        return Summary("Tensor", array.dtype, tuple(array.shape), is_suspect)

    def non_finite(self, array: Any) -> tuple[bool, bool]:
        if not array.is_floating_point() or array.is_sparse:
            return False, False
        return bool(array.isnan().any()), bool(array.isinf().any())

    def are_alike_and_finite(self, arrays: Sequence[Any]) -> bool:
        return math.isfinite(sys.modules["torch"].stack(arrays).sum())

    def stacked(self, arrays: Sequence[Any]) -> Any:
        return sys.modules["torch"].stack(arrays)

    def compact(self, array: Any) -> Any:
        storage = marks.storage_of(array)
        is_view = storage is not None and storage.nbytes() > self.byte_size(array)
        return array.clone() if is_view and not array.requires_grad else array

    def is_made_up(self, array: Any) -> bool:
        if not process.plan.shape_only:
            return False
        from .shape_only import storages

        return storages.state_of(marks.storage_of(array)) >= storages.MADE_UP

    def holding_kind(self, array: Any) -> HoldingKind:
        return "tensor"

    def device_of(self, array: Any) -> Any:
        return marks.device_of(array)

    def is_shared(self, array: Any) -> bool:
        return bool(array.is_shared())

    def always_pickles(self, array: Any) -> bool:
        return array.grad_fn is None

    def unobserved(self) -> Any:
        torch = sys.modules.get("torch")
        return torch._C.DisableTorchFunction() if torch else None


class Generator(GeneratorType):
    kind, global_name = "torch", "torch"

    def matches(self, value: Any) -> bool:
        return values.type_name(value) == "torch._C.Generator"

    def global_one(self) -> Any:
        return sys.modules["torch"].default_generator if "torch" in sys.modules else None

    def reseed(self, generator: Any, seed: int) -> None:
        generator.manual_seed(seed)

    def position(self, generator: Any) -> tuple[int, Any]:
        with values.unobserved():
            return zlib.crc32(Tensor().content(generator.get_state(), 1)), generator.initial_seed()


def culprit_kind(value: Any) -> CulpritKind | None:
    if Generator().matches(value):
        return "torch-generator"
    return "graph-tensor" if is_tensor(value) and value.grad_fn is not None else None
