"""Look inside samples and other values without running the user's code."""

from __future__ import annotations

import contextlib
import enum
import os
import reprlib
import sys
import zlib
from collections.abc import Iterator, Mapping
from itertools import islice
from types import ModuleType
from typing import Any

SCALARS = (bool, int, float, complex, str, bytes, type(None))
_MAX_DEPTH = 6
_MAX_ITEMS = 64
_MAX_LEAVES = 20_000
_MAX_BYTES = 1 << 20


def is_tensor(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return issubclass(type(value), getattr(torch, "Tensor", ()))


def is_paddle_tensor(value: Any) -> bool:
    return issubclass(type(value), getattr(sys.modules.get("paddle"), "Tensor", ()))


def is_ndarray(value: Any) -> bool:
    return issubclass(type(value), getattr(sys.modules.get("numpy"), "ndarray", ()))


def is_array(value: Any) -> bool:
    return is_tensor(value) or is_ndarray(value)


def is_image(value: Any) -> bool:
    return issubclass(type(value), getattr(sys.modules.get("PIL.Image"), "Image", ()))


def is_numpy_scalar(value: Any) -> bool:
    return issubclass(type(value), getattr(sys.modules.get("numpy"), "generic", ()))


def plain_torch() -> Any:
    """A context in which tensors show where they really are, and no mode sees what we do."""
    torch = sys.modules.get("torch")
    return torch._C.DisableTorchFunction() if torch else contextlib.nullcontext()


def byte_size(array: Any) -> int:
    return int(array.nbytes if is_ndarray(array) else array.numel() * array.element_size())


def type_name(value: Any) -> str:
    cls = type(value)
    if cls.__module__ in ("builtins", "__main__", "__mp_main__"):
        return cls.__name__
    return f"{cls.__module__}.{cls.__name__}"


def function_name(function: Any) -> str:
    inner = getattr(function, "func", function) if hasattr(function, "keywords") else function
    return str(getattr(inner, "__name__", type(inner).__name__))


def attributes(value: Any) -> dict[str, Any]:
    """An instance's own attributes, found without its `__getattr__` or properties."""
    if isinstance(value, (type, ModuleType)):
        return {}
    found: dict[str, Any] = {}
    with contextlib.suppress(AttributeError, TypeError):
        found.update(object.__getattribute__(value, "__dict__"))
    for cls in type(value).__mro__:
        slots = vars(cls).get("__slots__", ())
        for name in [slots] if isinstance(slots, str) else slots:
            if not name.startswith("__"):
                with contextlib.suppress(AttributeError):
                    found[name] = object.__getattribute__(value, name)
    return found


def key_step(key: Any) -> str:
    """Printing an arbitrary key runs its code; an optimizer's keys would touch the device."""
    parts = key if type(key) is tuple else (key,)
    is_plain = all(
        isinstance(part, (*SCALARS, enum.Enum, os.PathLike)) or is_numpy_scalar(part)
        for part in parts
    )
    return f"[{key!r}]" if is_plain else f"[<{type(key).__name__}>]"


def parts(value: Any, limit: int | None = None) -> list[tuple[str, Any]] | None:
    """The fields of a sample, each with its step in a path; None for a leaf."""
    if isinstance(value, SCALARS) or is_array(value) or is_image(value) or callable(value):
        return None
    if is_paddle_tensor(value):
        return None
    if isinstance(value, Mapping):
        return [(key_step(key), item) for key, item in islice(value.items(), limit)]
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return [(f".{name}", item) for name, item in zip(value._fields, value)]
    if isinstance(value, (list, tuple)):
        return [(f"[{position}]", item) for position, item in enumerate(value[:limit])]
    own = attributes(value)
    return [(f".{name}", item) for name, item in islice(own.items(), limit)] or None


def leaves(
    value: Any, path: str = "", limit: int | None = _MAX_ITEMS, depth: int = 0
) -> Iterator[tuple[str, Any]]:
    children = parts(value, limit) if depth < _MAX_DEPTH else None
    if children is None:
        yield path, value
        return
    for step, child in children:
        yield from leaves(child, path + step, limit, depth + 1)


def look(value: Any) -> str:
    """A value's type and shape, as a person would say it."""
    if is_array(value) or is_paddle_tensor(value):
        kind = "ndarray" if is_ndarray(value) else "Tensor"
        return f"{kind} {list(value.shape)} {str(value.dtype).rpartition('.')[2]}"
    if isinstance(value, (list, tuple)):
        return f"{type(value).__name__} of {len(value)}"
    if isinstance(value, Mapping):
        return f"{type(value).__name__} with keys {', '.join(sorted(map(str, value)))}"
    return "None" if value is None else type_name(value)


def plain_index(index: Any) -> Any:
    """An index as JSON can hold it."""
    if is_array(index) or is_numpy_scalar(index):
        index = index.tolist()
    if isinstance(index, (list, tuple)):
        return [plain_index(item) for item in index]
    return index if isinstance(index, (int, float, str, type(None))) else reprlib.repr(index)


def digest(value: Any, whole: bool = False) -> int:
    """Equal for equal content in any process. Large arrays are sampled unless `whole`."""
    total = 0
    for path, leaf in islice(leaves(value, limit=4096), _MAX_LEAVES):
        total = zlib.crc32(
            _content(leaf, whole), zlib.crc32(path.encode("ascii", "replace"), total)
        )
    return total


def quick_digest(value: Any) -> int:
    """For the millions of paths and pairs in an index."""
    items = value if type(value) in (tuple, list) else (value,)
    if all(type(item) in SCALARS for item in items):
        return zlib.crc32(ascii(value).encode())
    return digest(value)


def _content(leaf: Any, whole: bool) -> Any:
    if isinstance(leaf, bytes):
        return leaf
    if isinstance(leaf, (*SCALARS, os.PathLike, range)) or is_numpy_scalar(leaf):
        return ascii(leaf).encode()
    if isinstance(leaf, (set, frozenset)):
        return str(sum(digest(item) for item in islice(leaf, 100_000))).encode()
    if callable(leaf):
        return ascii(function_name(leaf)).encode()
    with contextlib.suppress(Exception), plain_torch():
        leaf = leaf.numpy() if is_paddle_tensor(leaf) else leaf
        if is_image(leaf):
            return leaf.tobytes()
        if is_array(leaf):
            return _array_content(leaf, 1 if whole else byte_size(leaf) // _MAX_BYTES | 1)
    return ascii(type_name(leaf)).encode()


def _array_content(array: Any, stride: int) -> Any:
    if is_ndarray(array):
        picked = array.reshape(-1)[::stride] if stride > 1 else array
        return str(digest(picked.tolist())).encode() if array.dtype.hasobject else picked.tobytes()
    import ctypes

    picked = array.detach().reshape(-1)[::stride].cpu().contiguous()
    return ctypes.string_at(picked.data_ptr(), byte_size(picked))
