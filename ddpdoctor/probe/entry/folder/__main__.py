"""Present a folder to the scan as a dataset whose samples are its files."""

from __future__ import annotations

import os
import sys
from collections import Counter

from ....evidence.base import Attribution
from ....evidence.job import NotExamined
from ...core import attribution
from ...core.process import process
from ...loaders import capture
from ...loaders.adapters import Adapter
from ...loaders.tracked_loader import ASSUMED
from . import kinds
from .faults import BrokenLink, NotDecoded
from .item import Item


def _list_files(root: str) -> list[str]:
    known, seen = [], set()
    skipped: Counter[str] = Counter()

    def unreadable(error: OSError) -> None:
        process.emit(
            NotExamined(f"the folder {error.filename}", str(error.strerror), blocking=True)
        )

    for folder, inner, names in os.walk(root, onerror=unreadable, followlinks=True):
        real = os.path.realpath(folder)
        if real in seen:
            inner.clear()  # a link has led back to it
            continue
        seen.add(real)
        inner.sort()
        for name in sorted(names):
            if kinds.of(name) is not None:
                known.append(os.path.join(folder, name))
            else:
                skipped[os.path.splitext(name)[1].lower() or "no extension"] += 1
    if skipped:
        counts = ", ".join(f"{count:,} {kind}" for kind, count in skipped.most_common(6))
        what = f"files of other kinds ({sum(skipped.values()):,})"
        process.emit(NotExamined(what, counts))
    return known


class Files:
    def __init__(self, root: str) -> None:
        found = _list_files(root)
        # A saved state may be of a scan of the common images alone, whose indexes must hold.
        self.paths = [path for path in found if kinds.of(path) is kinds.COMMON_IMAGES]
        self.other_paths = [path for path in found if kinds.of(path) is not kinds.COMMON_IMAGES]
        kinds.import_decoders(found)

    def __len__(self) -> int:
        return len(self.paths) + len(self.other_paths)

    def __getitem__(self, index: int) -> int:
        beyond = index - len(self.paths)
        path = self.paths[index] if beyond < 0 else self.other_paths[beyond]
        try:
            with open(path, "rb") as file:
                kinds.decode(Item(path, file, os.fstat(file.fileno()).st_size, path))
        except FileNotFoundError:
            if os.path.islink(path):
                raise BrokenLink(f"it leads to {os.readlink(path)}, which is not there") from None
            raise
        return 0


class _Loader:
    """The least that a scan needs to know of a loader."""

    adapter = Adapter()
    collate_fn = worker_init_fn = multiprocessing_context = batch_size = prefetch_factor = None
    _auto_collation = drop_last = persistent_workers = pin_memory = False
    num_workers = 0

    def __init__(self, dataset: Files) -> None:
        self.dataset, self._index_sampler = dataset, range(len(dataset))
        vars(self)[ASSUMED] = True


def _explain(error: BaseException) -> Attribution | None:
    return Attribution("probe", "seen", str(error)) if isinstance(error, NotDecoded) else None


if __name__ == "__main__":
    attribution.EXPLAINERS.add(_explain)
    capture.examine_only(_Loader(Files(sys.argv[1])), sys.argv[1], None)
