"""Files of arrays. Nothing in them is unpickled."""

from __future__ import annotations

import math
from typing import Any

from .faults import NotDecoded, TruncatedFile, UndecodableFile, decoding, lacking
from .item import BLOCK, Item, goes_on, library, read_through, require_room

_LONGEST_HEADER = 1 << 18


def decode_npy(item: Item) -> None:
    if library("numpy") is None:
        raise lacking("an array", "numpy")
    layout = library("numpy.lib.format")
    with decoding("NumPy"):
        is_first = layout.read_magic(item.file) == (1, 0)
        # The third version differs from the second only in the encoding of its fields' names.
        read = layout.read_array_header_1_0 if is_first else layout.read_array_header_2_0
        shape, _, dtype = read(item.file, max_header_size=_LONGEST_HEADER)
    if dtype.hasobject:
        raise NotDecoded("an array of objects is a pickle, and those are never loaded")
    declared, there = math.prod(shape) * dtype.itemsize, read_through(item.file)
    if there < declared:
        raise TruncatedFile(f"it has {there:,} of the {declared:,} bytes of its {shape} array")


def decode_safetensors(item: Item) -> None:
    """The library tests that the header accounts for every byte. Any bytes are valid numbers."""
    safetensors = library("safetensors")
    if safetensors is None or library("numpy") is None:
        raise lacking("safetensors", "safetensors numpy")
    with decoding("safetensors"):
        if item.path:
            with safetensors.safe_open(item.path, "numpy"):
                read_through(item.file)
        else:
            safetensors.deserialize(item.file.read())


def decode_hdf5(item: Item) -> None:
    h5py = library("h5py")
    if h5py is None:
        raise lacking("HDF5", "h5py")

    def visit(name: str, node: Any) -> None:
        if isinstance(node, h5py.Dataset):
            _read_dataset(item, node)
        goes_on()

    with decoding("h5py"), h5py.File(item.file, "r") as opened:
        opened.visititems(visit)


def _read_dataset(item: Item, dataset: Any) -> None:
    settings = dataset.id.get_create_plist()
    for number in range(settings.get_nfilters()):
        if not library("h5py").h5z.filter_avail(settings.get_filter(number)[0]):
            raise lacking("this compression of HDF5", "hdf5plugin")
    # These have their data in other files, or none.
    if dataset.is_virtual or dataset.external or not dataset.id.get_storage_size():
        return
    item.will_unpack(dataset.nbytes)
    try:
        for piece in _pieces(dataset):
            dataset[piece]
            goes_on()
    except OSError as error:
        raise UndecodableFile(f"h5py, in {dataset.name}: {error}") from None


def _pieces(dataset: Any) -> Any:
    if not dataset.shape or dataset.nbytes <= BLOCK:
        return [()]
    if dataset.chunks and dataset.nbytes // len(dataset) * dataset.chunks[0] > 16 * BLOCK:
        return dataset.iter_chunks()
    row, step = dataset.nbytes // len(dataset), (dataset.chunks or [1])[0]
    require_room(row)
    rows = max(1, BLOCK // (row * step)) * step
    return (slice(start, start + rows) for start in range(0, len(dataset), rows))
