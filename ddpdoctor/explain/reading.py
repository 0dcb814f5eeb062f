"""Read a log of any size and encoding, a block at a time, and take its lines apart."""

from __future__ import annotations

import codecs
import contextlib
import gzip
import io
import itertools
import re
from collections.abc import Iterator

from ..decoding import encoding_of

_BLOCK = 1 << 20
_LONGEST_LINE = 4000
_LINE, _STRAY_BYTE = re.compile(r"[^\r\n]+"), re.compile(r"[\udc80-\udcff]")
_COLOUR = re.compile(r"\x1b(\[[0-9;?]*[ -/]*[@-~]|\][^\x07\x1b]*(\x07|\x1b\\))")
_TIME = re.compile(r"\[?\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d[.,\d]*(Z|[+-]\d\d:?\d\d)?\]? ")
# srun -l, pdsh, Docker Compose, Ray, mpirun, torchrun's --tee and torch's own.
_SOURCE = re.compile(
    r" *(?P<task>\d+): |[\w.-]*[a-z.-]\d+: |[\w.-]+[-_]\d+ +\| |\(\w+ pid=\d+[^)]*\) "
    r"|\[\d+,(?P<mpi>\d+)\]<std(?:err|out)>: ?|\[rank(?P<rank>\d+)\]: ?|\[[a-z_]+(?P<local>\d+)\]:"
)


def blocks(stream: io.BufferedReader) -> Iterator[str]:
    """Each ends with a whole line. A carriage return ends one too, as progress bars have it."""
    source = gzip.GzipFile(fileobj=stream) if stream.peek(2)[:2] == b"\x1f\x8b" else stream
    start, rest = source.read(_BLOCK), ""
    encoding = encoding_of(start)
    errors = "surrogateescape" if encoding.startswith("utf-8") else "replace"
    pieces = itertools.chain([start], iter(lambda: source.read(_BLOCK), b""))
    for piece in codecs.iterdecode(pieces, encoding, errors):
        text = rest + piece
        end = max(text.rfind("\n"), text.rfind("\r", 0, -1)) + 1
        yield _readable(text[:end])
        rest = text[end:][-_LONGEST_LINE:]
    yield _readable(rest + "\n" if rest else rest)


def _readable(text: str) -> str:
    if not text.isascii() and _STRAY_BYTE.search(text):
        text = _LINE.sub(lambda line: _as_chinese(line[0]), text)
    return text.replace("\xa0", " ")  # as a log comes out of a web page or a chat


def _as_chinese(line: str) -> str:
    """Programs that write GB18030 share a log with those that write UTF-8, so it goes by line."""
    with contextlib.suppress(UnicodeDecodeError):
        if _STRAY_BYTE.search(line):
            return line.encode(errors="surrogateescape").decode("gb18030")
    return line


def split(line: str) -> tuple[str, int | None, str]:
    """Which process wrote a line, its rank if that shows, and the text."""
    text, writer, rank = _COLOUR.sub("", line[:_LONGEST_LINE]), "", None
    while found := _TIME.match(text) or _SOURCE.match(text):
        text = text[found.end() :]
        numbers = [number for number in found.groupdict().values() if number]
        writer += found[0].strip() if found.re is _SOURCE else ""
        rank = int(numbers[0]) if numbers else rank
    return writer, rank, text.rstrip()
