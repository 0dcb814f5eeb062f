"""In a scanner: reduce each sample's source and content to a number, to compare datasets by."""

from __future__ import annotations

import array
import json
import math
import os
import posix
import struct
import zlib
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple

from ...evidence.job import NotExamined
from ...protocol import fingerprints
from ..core.process import process
from ..introspect import value_types, values
from ..loaders.datasets import innermost, leaf_datasets
from .assignment import Assignment, Findings

# Larger files and arrays are sampled.
_WHOLE_FILE, _PIECE, _PIECES = 16 << 10, 4 << 10, 4
_WHOLE_ARRAY, _CHANNELS = 64 << 10, 16
# A smaller file may well equal another by chance, and is more often a label than the sample.
_TELLING_FILE = 1 << 10
_SMALL_SAMPLE = 512
_SHARE_OF_DISK = 0.2
_MOST_CLASS_NOTES = 20_000


def name_for(job: Assignment) -> str:
    """Empty if they would take much of the room that the run has for its own files."""
    room, count = os.statvfs(process.folder.notes), 0 if job.facts.stream else len(job.keys)
    if count * 2 * fingerprints.WIDTH > room.f_bavail * room.f_frsize * _SHARE_OF_DISK:
        why = "the temporary folder has too little room for that; TMPDIR names another"
        process.emit(NotExamined(f"what {job.facts.name} shares with other datasets", why))
        return ""
    return f"{zlib.crc32(job.facts.key.encode())}-{process.rank}"


def _print_of(data: bytes) -> bytes:
    return struct.pack("II", zlib.crc32(data), zlib.adler32(data))


def content_of(sample: Any) -> bytes:
    """Its arrays; or else its texts, or its numbers. The others are often an index or a name."""
    leaves = [leaf for _, leaf in values.leaves(sample, limit=4096)]
    found = []
    for leaf in leaves:
        if (known := value_types.array_type(leaf)) is not None and leaf.ndim:
            found.append(known.content(_thinned(leaf, known.byte_size(leaf)), 1))
        elif (image := value_types.image_type(leaf)) is not None:
            found.append(image.content(leaf))
    if found:
        return b"".join(found)
    texts = [leaf for leaf in leaves if isinstance(leaf, (str, bytes))]
    is_text = texts and len(leaves) - len(texts) < 8
    numbers = [values.plain_index(leaf) for leaf in leaves if not isinstance(leaf, (str, bytes))]
    return ascii(texts if is_text else numbers).encode()


def _thinned(array: Any, size: int) -> Any:
    """Every so many along its two longest axes, so that it is not copied whole."""
    if size <= _WHOLE_ARRAY:
        return array
    shape = list(array.shape)
    longest = sorted(range(len(shape)), key=shape.__getitem__)[-2:]
    longest = [axis for axis in longest if shape[axis] > _CHANNELS] or longest
    step = math.ceil((8 * size / _WHOLE_ARRAY) ** (1 / len(longest)))
    return array[tuple(slice(None, None, step if n in longest else 1) for n in range(len(shape)))]


def own_file(paths: Sequence[str]) -> tuple[str, bytes]:
    """The file that a sample is known by, and its fingerprint. A copy has the same."""
    best = ("", b"")
    for path in paths:
        try:
            descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        except OSError:
            continue
        try:
            status = os.fstat(descriptor)
            if status.st_size >= _TELLING_FILE:
                return path, _print_of(_pieces(descriptor, status.st_size))
            if not best[0] and status.st_size:
                best = (path, _print_of(f"{status.st_dev} {status.st_ino}".encode()))
        except OSError:
            pass  # a folder, or a pipe
        finally:
            os.close(descriptor)
    return best


def _pieces(descriptor: int, size: int) -> bytes:
    if size <= _WHOLE_FILE:
        return os.pread(descriptor, size, 0)
    starts = (n * (size - _PIECE) // (_PIECES - 1) for n in range(_PIECES))
    return b"".join([b"%d" % size, *(os.pread(descriptor, _PIECE, start) for start in starts)])


class _Noted(NamedTuple):
    position: int
    content: bytes
    read: list[str]
    # Its fields that hold one integer each.
    numbers: list[tuple[str, int]]


class Printer:
    """Writes each fingerprint at its sample's position, so loading one twice does no harm.

    All that takes a system call waits for `flush`, where it is several times quicker.
    """

    def __init__(self, job: Assignment) -> None:
        self._job, dataset = job, job.loader.dataset
        self._files = {
            part: posix.open(
                fingerprints.path(process.folder, job.prints, part),
                os.O_WRONLY | os.O_CREAT | os.O_APPEND * (part == "names"),
                0o600,
            )
            for part in ("source", "content", "names")
        }
        self._is_plain = job.facts.stream or job.keys == range(len(job.keys))
        # Parts of one dataset share a row even where loading it gives other content each time.
        leaves = leaf_datasets(dataset)
        is_part = not job.facts.stream and not (self._is_plain and leaves[0] is dataset)
        self._bases = {id(leaf): _digest_of(leaf) for leaf in leaves if is_part}
        self._classes: set[tuple[str, str, int]] = set()
        self._noted: list[_Noted] = []
        self._has_small_samples = self._has_failed = False

    def note(self, position: int, sample: Any, read: list[str]) -> None:
        content = content_of(sample)
        self._has_small_samples |= len(content) < _SMALL_SAMPLE
        numbers = list(_single_integers(sample)) if read else []
        self._noted.append(_Noted(position, _print_of(content), read, numbers))

    def note_alike(self, positions: range, samples: list[Any]) -> None:
        """Many small ones of one form, which have opened no file."""
        contents = _contents_of_alike(samples)
        self._has_small_samples |= len(contents[0]) < _SMALL_SAMPLE
        prints = array.array("I", bytes(fingerprints.WIDTH * len(contents)))
        prints[::2] = array.array("I", map(zlib.crc32, contents))
        prints[1::2] = array.array("I", map(zlib.adler32, contents))
        self._write("content", positions.start, prints.tobytes())
        if self._bases:
            self._write("source", positions.start, b"".join(map(self._row, positions)))
        if not self._is_plain:
            self._name([(position, "") for position in positions])

    def flush(self, found: Findings) -> None:
        noted, self._noted = self._noted, []
        here, sources, named = os.getcwd() if noted else "", {}, []
        for position, _, read, numbers in noted:
            path, source = own_file(read)
            path = path and os.path.normpath(os.path.join(here, path))
            sources[position] = source or self._row(position)
            named += [(position, path)] * bool(path or not self._is_plain)
            folder = os.path.basename(os.path.dirname(path))
            if path and len(self._classes) < _MOST_CLASS_NOTES:
                found.classes |= {(step, folder, n) for step, n in numbers} - self._classes
        self._classes |= found.classes
        for _, run in groupby(enumerate(noted), lambda pair: pair[1].position - pair[0]):
            together = [each for _, each in run]
            start = together[0].position
            self._write("content", start, b"".join(each.content for each in together))
            self._write("source", start, b"".join(sources[each.position] for each in together))
        self._name(named)
        found.has_small_samples, found.lacks_prints = self._has_small_samples, self._has_failed

    def _row(self, position: int) -> bytes:
        if not self._bases:
            return bytes(fingerprints.WIDTH)
        leaf, index = innermost(self._job.loader.dataset, self._index(position))
        return _print_of(ascii((self._bases.get(id(leaf)), index)).encode())

    def _index(self, position: int) -> Any:
        return values.plain_index(self._job.keys[position])

    def _name(self, named: list[tuple[int, str]]) -> None:
        wanted = [(p, self._index(p), path) for p, path in named if p < fingerprints.NAMED_BELOW]
        self._write("names", 0, "".join(json.dumps(line) + "\n" for line in wanted).encode())

    def _write(self, part: str, position: int, data: bytes) -> None:
        """The names are appended, whatever the position."""
        try:
            if any(data):
                os.pwrite(self._files[part], data, position * fingerprints.WIDTH)
        except OSError:
            self._has_failed = True


def _single_integers(sample: Any) -> Iterator[tuple[str, int]]:
    for step, part in values.parts(sample, 16) or ():
        is_one = values.is_array(part) and not part.ndim and "int" in str(part.dtype)
        if is_one or values.number_type(part) is int:
            yield step, int(part)


def _digest_of(dataset: Any) -> int:
    """Of the data that it holds, so that two objects which differ only in a transform are one."""
    held = values.attributes(dataset).values()
    length = values.length_of(dataset)
    parts = [part for value in held for part in (value if type(value) is tuple else (value,))]
    rows = [p for p in parts if values.is_array(p) or isinstance(p, (list, dict))]
    rows = [part for part in rows if values.length_of(part) == length]
    # With none to be seen, only the very object is the same, and no other rank has that.
    is_telling = any(values.is_array(p) and p.ndim > 1 for p in rows)
    return values.digest([length, rows] if is_telling else [process.rank, id(dataset)])


def _contents_of_alike(samples: list[Any]) -> list[bytes]:
    first = samples[0]
    if type(first) is dict:
        columns = list(zip(*map(dict.values, samples)))
    else:
        columns = list(zip(*samples)) if isinstance(first, (tuple, list)) else [tuple(samples)]
    stacked = []
    for column in columns:
        known = value_types.array_type(column[0])
        if known is None and values.parts(column[0]) is not None:
            return list(map(content_of, samples))
        if known is not None and column[0].ndim and (size := known.byte_size(column[0])):
            data = known.content(known.stacked(column), 1)
            stacked.append([data[start : start + size] for start in range(0, len(data), size)])
    if not stacked:
        return list(map(content_of, samples))
    return stacked[0] if len(stacked) == 1 else list(map(b"".join, zip(*stacked)))
