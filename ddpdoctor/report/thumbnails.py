"""The images among a finding's files, in a form that a page can embed."""

from __future__ import annotations

import base64
import itertools
from pathlib import Path
from typing import NamedTuple

from ..finding import Finding

# The browser decodes them: an image that is suspect could take our own process down.
_IMAGE_TYPES = {
    b"\xff\xd8\xff": "jpeg",
    b"\x89PNG": "png",
    b"GIF8": "gif",
    b"RIFF": "webp",
    b"BM": "bmp",
}
_MOST_SHOWN, _LARGEST_IMAGE = 7, 1 << 20


class Thumbnail(NamedTuple):
    source: str
    caption: str


def thumbnails(finding: Finding) -> list[Thumbnail]:
    found = (
        Thumbnail(source, f"{sample['index']}: {path.name}")
        for sample in finding.samples[:200]
        for path in map(Path, sample["files"][:2])
        if (source := _data_url(path))
    )
    return list(itertools.islice(found, _MOST_SHOWN))


def _data_url(path: Path) -> str:
    """Empty for a file that is not a small image."""
    try:
        if not path.is_file() or path.stat().st_size > _LARGEST_IMAGE:
            return ""
        data = path.read_bytes()
    except (OSError, ValueError):
        return ""
    kind = next((kind for magic, kind in _IMAGE_TYPES.items() if data.startswith(magic)), None)
    if kind is None or (kind == "webp" and data[8:12] != b"WEBP"):
        return ""
    return f"data:image/{kind};base64,{base64.b64encode(data).decode()}"
