"""Read a log of any size and encoding, a block at a time, and take its lines apart."""

from __future__ import annotations

import codecs
import gzip
import io
import re
from collections.abc import Iterator

_BLOCK = 1 << 20
_LONGEST_LINE = 4000
_COLOUR = re.compile(r"\x1b(\[[0-9;?]*[ -/]*[@-~]|\][^\x07\x1b]*(\x07|\x1b\\))")
_TIME = re.compile(r"\[?\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d[.,\d]*(Z|[+-]\d\d:?\d\d)?\]? ")
# srun -l, pdsh, Docker Compose, Ray, mpirun, torchrun's --tee and torch's own.
_SOURCE = re.compile(
    r" *(?P<task>\d+): |[\w.-]*[a-z.-]\d+: |[\w.-]+[-_]\d+ +\| |\(\w+ pid=\d+[^)]*\) "
    r"|\[\d+,(?P<mpi>\d+)\]<std(?:err|out)>: ?|\[rank(?P<rank>\d+)\]: ?|\[[a-z_]+(?P<local>\d+)\]:"
)


def _wide_encoding(start: bytes) -> str | None:
    if start[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
        return "utf-16"
    even, odd = start[0:2000:2].count(0), start[1:2000:2].count(0)
    is_wide = max(even, odd) > len(start[:2000]) // 8 and min(even, odd) < max(even, odd) / 4
    return ("utf-16-be" if even > odd else "utf-16-le") if is_wide else None


def _decoded(data: bytes) -> str:
    """One log may mix UTF-8 with a Chinese code page, line by line."""
    try:
        return data.decode().replace("\xa0", " ")  # as a log comes out of a web page or a chat
    except UnicodeDecodeError:
        if data.count(b"\n") > 1:
            return "".join(map(_decoded, data.splitlines(keepends=True)))
    try:
        return data.decode("gb18030")
    except UnicodeDecodeError:
        return data.decode(errors="surrogateescape")


def blocks(stream: io.BufferedReader) -> Iterator[str]:
    """Each ends with a whole line. A carriage return ends one too, as progress bars have it."""
    source = gzip.GzipFile(fileobj=stream) if stream.peek(2)[:2] == b"\x1f\x8b" else stream
    data, rest = source.read(_BLOCK).removeprefix(codecs.BOM_UTF8), b""
    wide = _wide_encoding(data)
    decoder = codecs.getincrementaldecoder(wide)("replace") if wide else None
    while data:
        data = rest + (decoder.decode(data).encode() if decoder else data)
        end = max(data.rfind(b"\n"), data.rfind(b"\r", 0, -1)) + 1
        yield _decoded(data[:end])
        rest, data = data[end:][-_LONGEST_LINE:], source.read(_BLOCK)
    yield _decoded(rest + b"\n" if rest else rest)


def split(line: str) -> tuple[str, int | None, str]:
    """Which process wrote a line, its rank if that shows, and the text."""
    text, writer, rank = _COLOUR.sub("", line[:_LONGEST_LINE]), "", None
    while found := _TIME.match(text) or _SOURCE.match(text):
        text = text[found.end() :]
        numbers = [number for number in found.groupdict().values() if number]
        writer += found[0].strip() if found.re is _SOURCE else ""
        rank = int(numbers[0]) if numbers else rank
    return writer, rank, text.rstrip()
