"""A job with a model and validation data, so that a scan has limits to hold and splits to compare.

Arguments: a workload of job.py, its size, and "pass" to load both sets once instead of training.
"""

import sys

import job
import torch
from torch.utils.data import DataLoader, Dataset, Subset


class Labelled(Dataset):
    def __init__(self, rows: Dataset, start: int, stop: int) -> None:
        self.rows, self.start, self.count = rows, start, stop - start

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return self.rows[self.start + index], index % 10


def main(workload: str, size: str, how: str = "train") -> None:
    data, count = getattr(job, workload)(int(size)), int(size)
    parts = (0, count * 9 // 10), (count * 9 // 10, count)
    sets = [Subset(data, range(*p)) if workload == "Photos" else Labelled(data, *p) for p in parts]
    train_loader = DataLoader(sets[0], 64, shuffle=how == "shuffle", num_workers=job.CORES)
    val_loader = DataLoader(sets[1], 64, num_workers=job.CORES)
    if how == "pass":
        for loader in (train_loader, val_loader):
            for _ in loader:
                pass
        return
    model = torch.nn.Linear(16, 10)
    for inputs, labels in train_loader:
        torch.nn.functional.cross_entropy(model(inputs.flatten(1)[:, :16]), labels).backward()
        break


if __name__ == "__main__":
    main(*sys.argv[1:])
