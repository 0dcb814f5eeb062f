"""A loop of one's own, with Fabric adding the sampler."""

import lightning as L
import torch
from torch.utils.data import DataLoader, TensorDataset

if __name__ == "__main__":
    fabric = L.Fabric(accelerator="cuda", devices=2)
    fabric.launch()
    fabric.seed_everything(0)
    model = torch.nn.Linear(4, 1)
    model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), lr=0.01))
    loader = fabric.setup_dataloaders(
        DataLoader(TensorDataset(torch.randn(2000, 4)), 8, shuffle=True)
    )
    for _ in range(20):
        for (rows,) in loader:
            optimizer.zero_grad()
            fabric.backward(model(rows).square().mean())
            optimizer.step()
        fabric.save("last.ckpt", {"model": model, "optimizer": optimizer})
