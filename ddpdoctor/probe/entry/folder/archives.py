"""Tar and zip shards. Their members are decoded in memory, and never written out."""

from __future__ import annotations

import bz2
import gzip
import io
import lzma
import posixpath
import tarfile
import warnings
import zipfile
from collections.abc import Callable
from typing import IO, Any, NamedTuple

from .faults import BadFile, BadMember, NotDecoded, TruncatedFile, UndecodableFile, decoding
from .item import BLOCK, Item, Unending, goes_on, read_through, require_room

# A shard in an archive may hold .npz files, which are archives too.
_MOST_NESTED = 3
_MEMBERS_NAMED = 5
_UNPACKERS: dict[bytes, Any] = {b"\x1f\x8b": gzip, b"BZ": bz2, b"\xfd7": lzma}
_ENCRYPTED = 1
_LARGEST_RECORD = 16 << 20


class Decoder(NamedTuple):
    decode: Callable[[Item], None]
    streams: bool


DecoderOf = Callable[[str], "Decoder | None"]


class _Members:
    """Goes on past a bad member, and says at the end what was wrong."""

    def __init__(self, decoder_of: DecoderOf, archive: Item) -> None:
        if archive.depth >= _MOST_NESTED:
            raise NotDecoded(f"beyond the limit: archives may be nested {_MOST_NESTED} deep")
        self._decoder_of, self._archive = decoder_of, archive
        self._bad: list[str] = []
        self._count = 0
        self._undecoded: NotDecoded | None = None

    def take(self, name: str, size: int, open_it: Callable[[], Any]) -> None:
        # What macOS packs beside each file has that file's extension, and no content of its kind.
        decoder = None if posixpath.basename(name).startswith("._") else self._decoder_of(name)
        try:
            with decoding("unpacking"), open_it() as file:
                if decoder is not None:
                    self._decode(decoder, name, size, file)
                read_through(file)  # to its checksum
        except BadFile as fault:
            self._count += 1
            self._bad += [f"{name} ({fault})"] * (self._count <= _MEMBERS_NAMED)
        except Unending:
            raise
        except NotDecoded as reason:
            self._undecoded = self._undecoded or reason
        goes_on()

    def _decode(self, decoder: Decoder, name: str, size: int, file: IO[bytes]) -> None:
        if not decoder.streams:
            require_room(size)
            file = io.BytesIO(file.read())
        with warnings.catch_warnings(record=True) as heard:
            decoder.decode(Item(name, file, size, within=self._archive))
        for each in heard:
            warnings.warn(f"{name!r}: {each.message}", each.category, stacklevel=1)

    def conclude(self) -> None:
        if self._bad:
            more = f"; and {self._count - len(self._bad):,} more" * (self._count > len(self._bad))
            raise BadMember("; ".join(self._bad) + more)
        if self._undecoded:
            raise self._undecoded


def decode_zip(decoder_of: DecoderOf, item: Item) -> None:
    members = _Members(decoder_of, item)
    with decoding("zipfile"), zipfile.ZipFile(item.file) as opened:
        item.will_unpack(sum(entry.file_size for entry in opened.infolist()))
        for entry in opened.infolist():
            if not entry.is_dir():
                members.take(entry.filename, entry.file_size, lambda e=entry: _open(opened, e))  # type: ignore[misc]
    members.conclude()


def _open(archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> IO[bytes]:
    if entry.flag_bits & _ENCRYPTED:
        raise NotDecoded("a member is encrypted")
    try:
        return archive.open(entry)
    except NotImplementedError:
        raise NotDecoded("Python cannot unpack a member's kind of compression") from None


def decode_tar(decoder_of: DecoderOf, item: Item) -> None:
    members = _Members(decoder_of, item)
    unpacker = _UNPACKERS.get(item.at(0, 2)) if item.at(257, 5) != b"ustar" else None
    file = unpacker.open(item.file) if unpacker else item.file
    with decoding("tarfile"), tarfile.TarFile(fileobj=file) as opened:
        while (entry := opened.next()) is not None:
            opened.members.clear()  # type: ignore[attr-defined]
            item.will_unpack(entry.size + tarfile.BLOCKSIZE)
            if not unpacker and opened.offset > item.size:
                raise TruncatedFile(f"it ends inside its member {entry.name}")
            if entry.isfile():
                members.take(entry.name, entry.size, lambda e=entry: opened.extractfile(e))  # type: ignore[misc]
        _require_end(item, file, opened.offset)
    members.conclude()


def _require_end(item: Item, file: IO[bytes], offset: int) -> None:
    """tarfile takes a missing or damaged header for the end, and so would the job."""
    file.seek(offset)
    size = 0
    while block := file.read(BLOCK):
        if block.strip(b"\0"):
            raise UndecodableFile(f"it goes on after byte {offset:,}, where readers stop")
        size += len(block)
        item.will_unpack(len(block))
    if size < tarfile.BLOCKSIZE:
        raise TruncatedFile("it ends without the mark of a tar file's end")
    # Writers pad to a whole record. A larger one than usual shows in the size of the file.
    total = offset + size
    record = max(tarfile.RECORDSIZE, total & -total, _LARGEST_RECORD * (total % (1 << 20) == 0))
    if size > 2 * tarfile.BLOCKSIZE + record:
        raise TruncatedFile(f"its last {size:,} bytes are zeros, as after a broken download")
