"""Parquet, Arrow and JSON Lines, to their last row."""

from __future__ import annotations

import gzip
import json
from typing import IO, Any

from .faults import UndecodableFile, decoding, lacking
from .item import MOST_HELD, Item, goes_on, library, require_room

_ROWS_AT_ONCE = 1024
_LINES_NAMED = 5


def decode_parquet(item: Item) -> None:
    parquet = library("pyarrow.parquet")
    if parquet is None:
        raise lacking("Parquet", "pyarrow")
    with decoding("pyarrow"):
        opened = parquet.ParquetFile(item.file, pre_buffer=False, page_checksum_verification=True)
        for group in range(opened.num_row_groups):
            item.will_unpack(opened.metadata.row_group(group).total_byte_size)
            for batch in opened.iter_batches(_ROWS_AT_ONCE, [group], use_threads=False):
                _validate(batch)


def decode_arrow(item: Item) -> None:
    """The datasets library writes the stream format under the name of the file format."""
    if library("pyarrow.feather") is None:
        raise lacking("Arrow", "pyarrow")
    ipc, head = library("pyarrow.ipc"), item.at(0, 6)
    options = ipc.IpcReadOptions(use_threads=False)
    with decoding("pyarrow"):
        if head.startswith(b"FEA1"):
            batches = [library("pyarrow.feather").read_table(item.file, use_threads=False)]
        elif head == b"ARROW1":
            opened = ipc.open_file(item.file, options=options)
            batches = map(opened.get_batch, range(opened.num_record_batches))  # type: ignore[assignment]
        else:
            batches = ipc.open_stream(item.file, options=options)
        for batch in batches:
            _validate(batch)
            item.will_unpack(batch.get_total_buffer_size())
        # Zeros read as the mark of a stream's end.
        if isinstance(batches, ipc.RecordBatchStreamReader) and item.file.tell() < item.size:
            raise UndecodableFile(f"it goes on after byte {item.file.tell():,}, where readers stop")


def _validate(batch: Any) -> None:
    batch.validate()
    for column in batch.columns:
        # Of other types this also tests rules for values, which writers break and readers ignore.
        if not column.type.num_fields and column.type.num_buffers > 2:
            column.validate(full=True)
    goes_on()


def decode_lines(item: Item) -> None:
    is_packed = item.extension == ".gz"
    file: IO[bytes] = gzip.GzipFile(fileobj=item.file, mode="rb") if is_packed else item.file  # type: ignore[assignment]
    named, bad, first = list[int](), 0, ""
    with decoding("gzip"):
        for number, line in enumerate(iter(lambda: file.readline(MOST_HELD + 1), b""), 1):
            require_room(len(line))
            item.will_unpack(len(line) * is_packed)
            if error := _error_in(line):
                bad, first = bad + 1, first or error
                named += [number] * (len(named) < _LINES_NAMED)
            if number % _ROWS_AT_ONCE == 0:
                goes_on()
    if bad:
        more = f" and {bad - len(named):,} more" if bad > len(named) else ""
        where = f"line{'s' * (bad > 1)} {', '.join(map(str, named))}{more}"
        raise UndecodableFile(f"no JSON on {where}: {first}")


def _error_in(line: bytes) -> str:
    try:
        if text := line.decode("utf-8-sig").strip():
            json.loads(text)
    except json.JSONDecodeError as error:
        return f"{error.msg}, at column {error.colno}"
    except (ValueError, RecursionError) as error:
        return str(error)
    return ""
