"""Whether a recording is as long as its container says. Most decoders stop early without a word."""

from __future__ import annotations

import math
import re
import warnings
from collections.abc import Iterator
from typing import Literal

from .faults import DamagedMedia, TruncatedFile
from .item import Item

# A writer that streams cannot go back to fill in the size, and leaves a huge one.
_UNKNOWN_FROM = 0x7F00_0000
# Some writers count the header as sound.
_WAV_HEADER = 44
_SPHERE_HEADER = 1024
_LAST_PAGE = 4
_MOST_PARTS = 100_000
_LONGEST_OGG_PAGE = 65_307
_SEGMENT = b"\x18\x53\x80\x67"


def require_whole(item: Item) -> None:
    head = item.at(0, 12)
    if head.startswith(b"OggS"):
        _require_last_page(item)
    declared = 0
    if head.startswith(b"RIFF") and head.endswith(b"WAVE"):
        declared = _end_of_chunk(item, b"data", "little")
    elif head.startswith(b"RIFX"):
        declared = _end_of_chunk(item, b"data", "big")
    elif head.startswith(b"RF64"):
        declared = int.from_bytes(item.at(20, 8), "little")
    elif head.startswith(b".snd"):
        declared = _known(int.from_bytes(head[8:], "big"), int.from_bytes(head[4:8], "big"))
    elif head.startswith(b"caff"):
        declared = _end_of_caf(item)
    elif head.startswith(b"NIST_1A"):
        declared = _end_of_sphere(item)
    elif head.startswith(b"FORM"):
        declared = _end_of_chunk(item, b"SSND", "big")
    elif head.startswith(b"RIFF"):
        declared = _known(int.from_bytes(head[4:8], "little"), 8)
    elif head[4:8] == b"ftyp":
        declared = max(_ends_of_boxes(item), default=0)
    elif head.startswith(b"\x1a\x45\xdf\xa3"):
        declared = _end_of_segment(item)
    if declared > item.size + _WAV_HEADER * head.endswith(b"WAVE"):
        raise TruncatedFile(f"it has {item.size:,} of the {declared:,} bytes that its header says")


def _known(size: int, start: int) -> int:
    return start + size if size < _UNKNOWN_FROM else 0


def _end_of_chunk(item: Item, name: bytes, order: Literal["little", "big"]) -> int:
    offset = 12
    for _ in range(_MOST_PARTS):
        head = item.at(offset, 8)
        size = int.from_bytes(head[4:], order)
        if len(head) < 8 or head.startswith(name):
            return _known(size, offset + 8) if len(head) == 8 else 0
        offset += 8 + size + size % 2
    return 0


def _end_of_caf(item: Item) -> int:
    offset = 8
    for _ in range(_MOST_PARTS):
        head = item.at(offset, 12)
        size = int.from_bytes(head[4:], "big", signed=True)
        offset += 12 + size
        if len(head) < 12 or size < 0 or head.startswith(b"data"):
            return offset if head.startswith(b"data") else 0
    return 0


def _end_of_sphere(item: Item) -> int:
    header = item.at(0, _SPHERE_HEADER)
    sizes = re.findall(rb"^(?:sample_count|sample_n_bytes|channel_count) -i (\d+)", header, re.M)
    is_plain = len(sizes) == 3 and b"embedded-" not in header
    return _SPHERE_HEADER + math.prod(map(int, sizes)) if is_plain else 0


def _ends_of_boxes(item: Item) -> Iterator[int]:
    """Those of an MP4 file that hold its frames or their index."""
    offset = 0
    for _ in range(_MOST_PARTS):
        head = item.at(offset, 16)
        size = int.from_bytes(head[:4], "big")
        size = int.from_bytes(head[8:], "big") if size == 1 else size
        if len(head) < 8 or size < 8:
            return
        offset += size
        if head[4:8] in (b"mdat", b"moov", b"moof"):
            yield offset
        if offset >= item.size:
            return


def _end_of_segment(item: Item) -> int:
    """Of a Matroska file. The size is a number whose leading zeros give its own length."""
    head = item.at(0, 256)
    start = head.find(_SEGMENT) + len(_SEGMENT)
    if not len(_SEGMENT) <= start < len(head):
        return 0
    length = 9 - head[start].bit_length()
    unknown = (1 << 7 * length) - 1
    size = int.from_bytes(head[start : start + length], "big") & unknown
    return 0 if size == unknown else start + length + size


def _require_last_page(item: Item) -> None:
    tail = item.at(item.size - _LONGEST_OGG_PAGE, _LONGEST_OGG_PAGE)
    page = tail[tail.rfind(b"OggS\0") :] if b"OggS\0" in tail else b""
    count = page[26] if len(page) > 26 else 0
    if len(page) < 27 + count + sum(page[27 : 27 + count]):
        raise TruncatedFile("it ends in the middle of a page")
    if not page[5] & _LAST_PAGE and page.endswith(bytes(64)):
        raise TruncatedFile("it ends in zeros before its last page, as after a broken download")
    if not page[5] & _LAST_PAGE:  # as a recording of a live stream does
        warnings.warn(DamagedMedia("it lacks its last page, and may be cut short"), stacklevel=1)
