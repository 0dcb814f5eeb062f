"""Which decoder a file gets, by its name."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

from . import archives, arrays, images, media, tables
from .faults import EmptyFile, NotDecoded, UndecodableFile
from .item import Item, library

_LFS_POINTER = b"version https://git-lfs."


class Kind(NamedTuple):
    extensions: str
    decode: Callable[[Item], None]
    modules: str = ""
    # Its decoder reads from start to end, so a member need not be held in memory.
    streams: bool = False


def of(name: str) -> Kind | None:
    stem, last = os.path.splitext(name.lower())
    return _BY_EXTENSION.get(os.path.splitext(stem)[1] + last) or _BY_EXTENSION.get(last)


def decode(item: Item) -> None:
    kind = of(item.name)
    assert kind is not None
    if not item.size:
        raise EmptyFile("it has no content")
    if item.path and item.at(0, len(_LFS_POINTER)) == _LFS_POINTER:
        raise UndecodableFile("it is a pointer of Git LFS; git lfs pull fetches the content")
    if os.path.basename(item.name).startswith("._") and item.at(0, 4) == b"\0\5\26\7":
        raise UndecodableFile("macOS has left it beside the real file; loaders take it for data")
    kind.decode(item)


def _of_member(name: str) -> archives.Decoder | None:
    kind = of(name)
    return archives.Decoder(decode, kind.streams) if kind else None


def _pickled(item: Item) -> None:
    if item.at(0, 4) == b"PK\3\4":  # what torch.save writes has checksums
        archives.decode_zip(lambda name: None, item)
    raise NotDecoded("pickles are never loaded, as that runs code; scan the script's dataset")


def _without_decoder(item: Item) -> None:
    raise NotDecoded(f"ddpdoctor has no decoder for {item.extension}; scan the script's dataset")


_IMAGES = "PIL.Image cv2"
_ALL = f"{_IMAGES} soundfile numpy"
COMMON_IMAGES = Kind(" ".join(images.FORMATS), images.decode, _IMAGES)
_TAR = Kind(
    ".tar .tar.gz .tgz .tar.bz2 .tar.xz", partial(archives.decode_tar, _of_member), _ALL, True
)
_KINDS = (
    COMMON_IMAGES,
    _TAR,
    Kind(".avif .jp2 .heic .heif", images.decode_rare, _IMAGES),
    Kind(".wav .flac .ogg .oga .opus .mp3 .aif .aiff .au .caf .sph", media.sound, "soundfile"),
    Kind(".m4a .aac .wma .amr", media.sound_by_ffmpeg, "av"),
    Kind(".mp4 .m4v .mov .mkv .webm .avi .mpg .mpeg .wmv .flv .ogv .3gp", media.video, "av"),
    Kind(".npy", arrays.decode_npy, "numpy", streams=True),
    Kind(".npz", partial(archives.decode_zip, _of_member), "numpy"),
    Kind(".safetensors", arrays.decode_safetensors, "numpy safetensors"),
    Kind(".h5 .hdf5", arrays.decode_hdf5, "hdf5plugin h5py"),
    Kind(".parquet .pq", tables.decode_parquet, "pyarrow.parquet"),
    Kind(".arrow .feather", tables.decode_arrow, "pyarrow.feather"),
    Kind(".jsonl .ndjson .jsonl.gz .ndjson.gz", tables.decode_lines, streams=True),
    Kind(".zip", partial(archives.decode_zip, _of_member), _ALL),
    Kind(".pt .pth .pth.tar .ckpt .pkl .pickle .joblib", _pickled),
    Kind(".tfrecord .tfrecords .dcm .nii .nii.gz .exr .mat .mdb .7z .rar .zst", _without_decoder),
)
_BY_EXTENSION = {extension: kind for kind in _KINDS for extension in kind.extensions.split()}


def import_decoders(paths: Iterable[str]) -> None:
    """Once, before the scanners are forked; and only those that these files need."""
    for kind in set(filter(None, map(of, paths))):
        for name in kind.modules.split():
            library(name)
