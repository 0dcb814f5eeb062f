"""Loaders that are built in hooks, one of them a stream that splits itself."""

import lightning as L
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info


class Rows(IterableDataset):
    def __iter__(self):
        worker = get_worker_info()
        numbers = range(worker.id, 4000, worker.num_workers) if worker else range(4000)
        return (torch.full((4,), n / 4000) + torch.randn(4) / 10_000 for n in numbers)


class Data(L.LightningDataModule):
    def train_dataloader(self):
        return DataLoader(Rows(), batch_size=16, num_workers=2, persistent_workers=True)

    def val_dataloader(self):
        return DataLoader(list(torch.rand(64, 4)), batch_size=16)


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 4)

    def training_step(self, batch):
        return (self.layer(batch) - batch).square().mean()

    def validation_step(self, batch):
        self.log("error", self.training_step(batch))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


if __name__ == "__main__":
    L.Trainer(devices=1, max_steps=10**6, accumulate_grad_batches=4).fit(Model(), datamodule=Data())
