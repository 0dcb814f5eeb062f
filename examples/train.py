"""A small job with planted faults, for scripts/demo. Each is marked FAULT."""

import ctypes

import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset


class Clips(Dataset):
    def __init__(self, first, count):
        self.first, self.count = first, count
        self.libc = ctypes.CDLL(None)  # FAULT: cannot be pickled

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        clip = self.first + index
        name = None if clip == 31_337 else b"clip-%d" % clip
        length = 40 + self.libc.strlen(name) + clip % 7  # FAULT: one clip has no name
        wave = torch.sin(torch.arange(length) * float(clip != 42_000))
        return {"audio": wave / wave.abs().max(), "speaker": clip % 5}  # FAULT: one is silent


def pad(rows):
    audio = pad_sequence([row["audio"] for row in rows], batch_first=True)
    return {"audio": audio, "speaker": torch.tensor([row["speaker"] for row in rows])}


def main():
    train_loader = DataLoader(Clips(0, 50_000), 32, num_workers=2, collate_fn=pad)
    valid_loader = DataLoader(Clips(50_000, 500), 32, num_workers=2)  # FAULT: does not pad
    model = torch.nn.Linear(40, 5)
    for batch in train_loader:
        scores = model(batch["audio"][:, :40])
        torch.nn.functional.cross_entropy(scores, batch["speaker"]).backward()
    for batch in valid_loader:
        model(batch["audio"][:, :40])


if __name__ == "__main__":
    main()
