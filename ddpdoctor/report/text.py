"""Make the user's text safe to show, and fit it to a width."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterator

from rich.cells import cell_len, chop_cells

_UNUSUAL = re.compile(r"[^\n\x20-\x7e]")
# They move the cursor, break the line or reorder the text around them.
_HARMFUL = ("Cc", "Cs", "Zl", "Zp")
_DIRECTION_MARKS = ("LRE", "RLE", "LRO", "RLO", "PDF", "LRI", "RLI", "FSI", "PDI")


def harmless(text: str) -> str:
    return _UNUSUAL.sub(lambda found: _visible(found[0]), text)


def _visible(character: str) -> str:
    if character == "\t":
        return "    "
    if "\udc80" <= character <= "\udcff":
        return f"\\x{ord(character) - 0xDC00:02x}"  # a byte that did not decode
    is_harmful = unicodedata.category(character) in _HARMFUL
    if is_harmful or unicodedata.bidirectional(character) in _DIRECTION_MARKS:
        return character.encode("unicode_escape").decode()
    return character


def wrapped(text: str, width: int) -> Iterator[str]:
    """By terminal cells, since Chinese and Japanese take two."""
    for paragraph in harmless(text).split("\n"):
        line = ""
        for word in re.findall(r" *[^ ]+", paragraph):
            if line and cell_len(line + word) > width:
                yield line
                line, word = "", word.lstrip()
            *whole, line = chop_cells(line + word, width) or [""]
            yield from whole
        yield line
