"""A LightningModule on two GPUs, with validation every so many steps and a checkpoint to resume."""

import os

import lightning as L
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader, TensorDataset, random_split


class Classifier(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(
            torch.nn.Linear(8, 16), torch.nn.ReLU(), torch.nn.Linear(16, 3)
        )

    def loss(self, batch):
        return torch.nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def training_step(self, batch):
        return self.loss(batch)

    def validation_step(self, batch):
        self.log("val_loss", self.loss(batch), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


if __name__ == "__main__":
    L.seed_everything(1, workers=True)
    train, val = random_split(
        TensorDataset(torch.randn(9000, 8), torch.arange(9000) % 3), [0.9, 0.1]
    )
    train_loader = DataLoader(train, 8, shuffle=True, num_workers=2, pin_memory=True)
    val_loader = DataLoader(val, 8, num_workers=1)
    saver = ModelCheckpoint("checkpoints", monitor="val_loss", save_last=True)
    trainer = L.Trainer(
        accelerator="gpu", devices=2, strategy="ddp", precision="16-mixed", max_epochs=50,
        val_check_interval=400, callbacks=[saver],
    )  # fmt: skip
    last = "checkpoints/last.ckpt"
    trainer.fit(
        Classifier(), train_loader, val_loader, ckpt_path=last if os.path.exists(last) else None
    )
