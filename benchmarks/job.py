"""The job that is measured. Arguments: a workload, its size, and how to run it."""

import ctypes
import multiprocessing
import os
import sys
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset

CORES = len(os.sched_getaffinity(0))


class Photos(Dataset):
    def __init__(self, count: int) -> None:
        self.paths = sorted(map(str, Path("photos").iterdir()))[:count]

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        image = Image.open(self.paths[index]).convert("RGB").resize((224, 224))
        return torch.from_numpy(np.array(image)).permute(2, 0, 1).float() / 255, index % 10


class Rows(Dataset):
    def __init__(self, count: int) -> None:
        self.rows = torch.rand(count, 16)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> torch.Tensor:
        return self.rows[index]


class Computed(Dataset):
    """Holds nothing, so that all memory which grows with its length is the scan's."""

    def __init__(self, count: int) -> None:
        self.count, self.row = count, torch.rand(16)

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> torch.Tensor:
        return self.row


class Segfaults(Computed):
    def __getitem__(self, index: int) -> torch.Tensor:
        if index % 200 == 77:
            ctypes.string_at(0)
        return self.row


class Failing(Computed):
    def __getitem__(self, index: int) -> torch.Tensor:
        raise ValueError(f"row {index} is broken")


def load_share(dataset: Dataset, first: int) -> None:
    torch.set_num_threads(1)
    for index in range(first, len(dataset), CORES):
        dataset[index]


def main(workload: str, size: str, how: str = "loader", workers: str = str(CORES)) -> None:
    dataset = globals()[workload](int(size))
    if how == "bare":
        fork = multiprocessing.get_context("fork")
        loops = [fork.Process(target=load_share, args=(dataset, n)) for n in range(CORES)]
        for loop in loops:
            loop.start()
        for loop in loops:
            loop.join()
        return
    method = None if how == "loader" else how
    loader = DataLoader(dataset, 64, num_workers=int(workers), multiprocessing_context=method)
    for _ in loader:
        pass


if __name__ == "__main__":
    main(*sys.argv[1:])
