"""Remember which tensors are certainly on the CPU, and where each was made.

A tensor with neither this mark nor a device's is one that we lost track of. It raises no alarm, and
nor does anything that is made from it.
"""

from __future__ import annotations

import linecache
import sys
from types import FrameType
from typing import Any, NamedTuple

from ....core import frames
from . import marks

# What `.device` answers for the two. Both equal any "cpu", and we know them when they return.
_answers: dict[bool, Any] = {}
# "unsure": the job may hold a "cpu" that stands for a device. "misled": it may have acted on one.
_doubts: set[str] = set()


class Origin(NamedTuple):
    file: str = ""
    line: int = 0
    function: str = ""
    how: str = "made"


def is_plain(tensor: Any) -> bool:
    torch = sys.modules["torch"]
    return type(tensor) is torch.Tensor or type(tensor) is torch.nn.Parameter


def here(how: str = "made") -> Origin:
    return Origin(*frames.user_line(sys._getframe(1)), how)


def origin_of(tensor: Any) -> Origin | None:
    found: Origin | None = marks.read_host(marks.storage_of(tensor)) if is_plain(tensor) else None
    return found


def note(tensor: Any, origin: Origin | None) -> None:
    """It is on the CPU, unless it has a mark already."""
    if origin is not None and is_plain(tensor) and tensor.is_cpu:
        storage = marks.storage_of(tensor)
        if marks.read(storage) is None and marks.read_host(storage) is None:
            marks.write_host(storage, origin)


def forget(tensor: Any) -> None:
    marks.write_host(marks.storage_of(tensor), None)


def device(is_certain: bool) -> Any:
    if is_certain not in _answers:
        _answers[is_certain] = sys.modules["torch"].device("cpu")
    return _answers[is_certain]


def is_answer(name: Any) -> bool:
    return any(name is answer for answer in _answers.values())


def is_meant_by(name: Any, is_from_torch: bool) -> bool:
    """Whether a device argument that names the CPU would do so on real hardware too."""
    if is_answer(name):
        return name is device(True)
    return not is_from_torch and "unsure" not in _doubts


def note_substitute() -> None:
    _doubts.add("unsure")


def note_question(caller: FrameType, is_decision: bool) -> None:
    """Code other than torch's asked where a tensor is that we lost track of, and heard "cpu"."""
    _doubts.add("unsure")
    line = linecache.getline(caller.f_code.co_filename, caller.f_lineno)
    is_compared = "device.type" in line and any(word in line for word in ("==", "!=", " in "))
    if (is_decision or is_compared) and frames.is_user_file(caller.f_code.co_filename):
        _doubts.add("misled")


def is_trusted() -> bool:
    return "misled" not in _doubts
