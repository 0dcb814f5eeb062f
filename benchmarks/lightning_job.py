"""A small Lightning job. Its argument is the number of loaders: one trains, the rest validate."""

import sys

import lightning
import torch
from torch.utils.data import DataLoader, Dataset


class Rows(Dataset):
    def __init__(self, count: int) -> None:
        self.rows, self.labels = torch.rand(count, 16), torch.randint(4, (count,))

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        return self.rows[index], self.labels[index]


class Classifier(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layer = torch.nn.Linear(16, 4)

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        return torch.nn.functional.cross_entropy(self.layer(batch[0]), batch[1])

    def validation_step(self, batch: list[torch.Tensor], _: int, dataloader_idx: int = 0) -> None:
        self.log("loss", self.training_step(batch))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters())


def main(loaders: int) -> None:
    train = DataLoader(Rows(512), 32, shuffle=True, num_workers=2)
    others = [DataLoader(Rows(128 + 8 * n), 32, num_workers=2) for n in range(1, loaders)]
    trainer = lightning.Trainer(max_epochs=1, devices=1, default_root_dir="lightning_runs")
    trainer.fit(Classifier(), train, others)


if __name__ == "__main__":
    main(int(sys.argv[1]))
