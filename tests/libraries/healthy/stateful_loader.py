"""torchdata's loader, whose position is saved with the model."""

import os

import torch
from torch.utils.data import TensorDataset
from torchdata.stateful_dataloader import StatefulDataLoader

if __name__ == "__main__":
    loader = StatefulDataLoader(
        TensorDataset(torch.randn(90_000, 4)), 8, shuffle=True, num_workers=2
    )
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    if os.path.exists("last.pt"):
        saved = torch.load("last.pt", weights_only=False)
        model.load_state_dict(saved["model"])
        loader.load_state_dict(saved["loader"])
    for step, (rows,) in enumerate(loader, 1):
        optimizer.zero_grad()
        model(rows).square().mean().backward()
        optimizer.step()
        if step % 2000 == 0:
            torch.save({"model": model.state_dict(), "loader": loader.state_dict()}, "last.pt")
