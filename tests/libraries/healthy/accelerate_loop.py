"""Loaders that `prepare` rebuilds, with gradient accumulation.

Launch: accelerate launch --num_processes 8 --mixed_precision bf16
"""

import os

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from torch.utils.data import DataLoader, TensorDataset

if __name__ == "__main__":
    accelerator = Accelerator(gradient_accumulation_steps=3)
    set_seed(0)
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.AdamW(model.parameters())
    train_loader = DataLoader(TensorDataset(torch.randn(3001, 4)), 8, shuffle=True, num_workers=1)
    eval_loader = DataLoader(TensorDataset(torch.randn(501, 4)), 8)
    model, optimizer, train_loader, eval_loader = accelerator.prepare(
        model, optimizer, train_loader, eval_loader
    )
    if os.path.isdir("state"):
        accelerator.load_state("state")
    for _ in range(10):
        for (rows,) in train_loader:
            with accelerator.accumulate(model):
                accelerator.backward(model(rows).square().mean())
                optimizer.step()
                optimizer.zero_grad()
        with torch.no_grad():
            scores = [accelerator.gather_for_metrics(model(rows)) for (rows,) in eval_loader]
        accelerator.print(torch.cat(scores).mean())
        accelerator.save_state("state")
