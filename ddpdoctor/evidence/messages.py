"""Cut an error's text down to what a person needs of it."""

from __future__ import annotations

import re

_COLOUR = re.compile(r"\x1b\[[0-9;:]*[mK]")
NATIVE_FRAME = re.compile(r"frame #\d+: ")
# Native stacks, rules and headings, and advice that comes with every error of a library.
_FILLER = re.compile(
    rf"{NATIVE_FRAME.pattern}|\W*$|"
    r"\d+ {2,}\S|Exception raised from |C\+\+ Traceback|Error Message Summary"
    r"|Not support stack backtrace|CUDA kernel errors might be|For debugging consider passing"
    r"|Compile with `?TORCH_USE_CUDA_DSA|Search for `cudaError|\w+: (registered|fallthrough reg)"
    r"|\(1\) In PyTorch 2.6, we|\(2\) Alternatively, to load with"
    r"|Check the documentation of torch.load"
)
_GAP = " ... "


def without_colours(text: str) -> str:
    return _COLOUR.sub("", text)


def telling_lines(message: str) -> list[str]:
    lines = [line.rstrip() for line in without_colours(message).strip().split("\n")]
    return [line for line in lines if not _FILLER.match(line.lstrip())] or [*filter(None, lines)]


def clipped(text: str, length: int) -> str:
    """Cut between words where it can: half of a secret would not be recognised and hidden."""
    if len(text) <= length:
        return text
    return re.sub(r"[!-~]{1,200}\Z", "", text[: length + 1])[:length].rstrip()


def abridged(text: str, length: int) -> str:
    """Its start and its end, since a long message often comes to the point last."""
    if len(text) <= length:
        return text
    tail = clipped(text[::-1], length // 3)[::-1]
    return clipped(text, length - length // 3 - len(_GAP)) + _GAP + tail
