"""Look inside samples and other values without running the user's code."""

from __future__ import annotations

import contextlib
import enum
import os
import reprlib
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from itertools import islice
from types import ModuleType
from typing import Any

from .value_types import ARRAYS, array_type, image_type, scalar_type

SCALARS = (bool, int, float, complex, str, bytes, type(None))
_MAX_DEPTH = 6
_MAX_ITEMS = 64
_MAX_LEAVES = 20_000
_MAX_BYTES = 1 << 20


def is_array(value: Any) -> bool:
    return array_type(value) is not None


def is_library_scalar(value: Any) -> bool:
    return scalar_type(value) is not None


def number_type(value: Any) -> type | None:
    """bool, int or float, for those and for a library's scalars that are like them."""
    known = scalar_type(value)
    if known is not None:
        return known.python_type(value)
    return next((cls for cls in (bool, int, float) if isinstance(value, cls)), None)


def holds_objects(value: Any) -> bool:
    """Whether it is an array of Python objects."""
    known = array_type(value)
    return known is not None and known.holding_kind(value) == "objects"


def is_shared(value: Any) -> bool:
    known = array_type(value)
    return known is not None and known.is_shared(value)


def is_made_up(value: Any) -> bool:
    known = array_type(value)
    return known is not None and known.is_made_up(value)


def device_of(value: Any) -> Any:
    """The accelerator that holds it, if it is an array on one."""
    known = array_type(value)
    return None if known is None else known.device_of(value)


def byte_size(value: Any) -> int:
    """Of an array's data; 0 for anything else."""
    known = array_type(value)
    return 0 if known is None else known.byte_size(value)


def unobserved() -> AbstractContextManager[Any]:
    """A context in which arrays show where they really are, and the stand-in sees nothing."""
    for known in ARRAYS:
        if (inside := known.unobserved()) is not None:
            return inside
    return contextlib.nullcontext()


def way_to_look_unobserved() -> Callable[[], Any]:
    """`unobserved`, for a loop in which each call counts."""
    return next((known.unobserved for known in ARRAYS if known.unobserved()), unobserved)


def length_of(sized: Any) -> int | None:
    try:
        return len(sized)
    except Exception:
        return None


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
    """As in `['label']`. Other keys are not printed: that runs their code, or uses a device."""
    if isinstance(key, enum.Enum):
        return f"[{type(key).__name__}.{key._name_}]"
    parts = key if type(key) is tuple else (key,)
    is_plain = all(
        isinstance(part, (*SCALARS, os.PathLike)) or is_library_scalar(part) for part in parts
    )
    return f"[{key!r}]" if is_plain else f"[<{type(key).__name__}>]"


def parts(value: Any, limit: int | None = None) -> list[tuple[str, Any]] | None:
    """The fields of a sample, each with its step in a path; None for a leaf."""
    if isinstance(value, SCALARS) or is_array(value) or image_type(value) or callable(value):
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


def kind_name(value: Any) -> str:
    """A value's type. The subclasses of a library's array all count as that array."""
    if (known := array_type(value)) is not None:
        return known.name
    if isinstance(value, (list, tuple, Mapping)):
        return type(value).__name__
    return "None" if value is None else type_name(value)


def look(value: Any) -> str:
    """A value's type and shape, as a person would say it."""
    kind = kind_name(value)
    if is_array(value):
        return f"{kind} {list(value.shape)} {str(value.dtype).rpartition('.')[2]}"
    if isinstance(value, (list, tuple)):
        return f"{kind} of {len(value)}"
    if isinstance(value, Mapping):
        return f"{kind} with keys {', '.join(sorted(map(str, value)))}"
    return kind


def plain_index(index: Any) -> Any:
    """An index as JSON can hold it."""
    if type(index) is int:
        return index
    if is_array(index) or is_library_scalar(index):
        index = index.tolist()
    if isinstance(index, (list, tuple)):
        return [plain_index(item) for item in index]
    return index if isinstance(index, (int, float, str, type(None))) else reprlib.repr(index)


def digest(value: Any, whole: bool = False) -> int:
    """Equal for equal content in any process. Large arrays are sampled unless `whole`."""
    if is_array(value):
        return zlib.crc32(_content(value, whole))
    total = 0
    for path, leaf in islice(leaves(value, limit=4096), _MAX_LEAVES):
        total = zlib.crc32(
            _content(leaf, whole), zlib.crc32(path.encode("ascii", "replace"), total)
        )
    return total


def quick_digest(value: Any) -> int:
    """Like `digest`, but fast enough for each of the millions of items in a dataset's index."""
    items = value if type(value) in (tuple, list) else (value,)
    if all(type(item) in SCALARS for item in items):
        return zlib.crc32(ascii(value).encode())
    return digest(value)


def _content(leaf: Any, whole: bool) -> Any:
    if (array := array_type(leaf)) is not None:
        with contextlib.suppress(Exception), unobserved():
            return array.content(leaf, 1 if whole else array.byte_size(leaf) // _MAX_BYTES | 1)
    if isinstance(leaf, bytes):
        return leaf
    if isinstance(leaf, (*SCALARS, os.PathLike, range)) or is_library_scalar(leaf):
        return ascii(leaf).encode()
    if isinstance(leaf, (set, frozenset)):
        return str(sum(digest(item) for item in islice(leaf, 100_000))).encode()
    if callable(leaf):
        return ascii(function_name(leaf)).encode()
    with contextlib.suppress(Exception), unobserved():
        if (image := image_type(leaf)) is not None:
            return image.content(leaf)
    return ascii(type_name(leaf)).encode()
