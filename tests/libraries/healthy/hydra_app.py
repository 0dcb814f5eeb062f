"""A Hydra application that moves into its own output folder."""

from dataclasses import dataclass

import hydra
import torch
from hydra.core.config_store import ConfigStore
from torch.utils.data import DataLoader, TensorDataset


@dataclass
class Settings:
    workers: int = 2
    epochs: int = 40


ConfigStore.instance().store(name="settings", node=Settings)


@hydra.main(config_name="settings", version_base="1.1", config_path=None)
def main(settings):
    loader = DataLoader(TensorDataset(torch.randn(999, 4)), 8, True, num_workers=settings.workers)
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(settings.epochs):
        for (rows,) in loader:
            optimizer.zero_grad()
            model(rows).square().mean().backward()
            optimizer.step()
        torch.save(model.state_dict(), "last.pt")


if __name__ == "__main__":
    main()
