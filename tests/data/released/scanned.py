"""The job behind the scan's reports and state. The state holds a digest of this class."""

import os

import torch
from torch.utils.data import DataLoader, Dataset


class Rows(Dataset):
    def __len__(self):
        return 40

    def __getitem__(self, index):
        if index < int(os.environ.get("ALREADY_SCANNED", "0")):
            raise RuntimeError("this sample was loaded again")
        if index in (3, 7, 31):
            raise ValueError("the row is empty")
        return torch.full((2,), float("nan") if index == 11 else 1.0)


loader = DataLoader(Rows(), batch_size=4)
