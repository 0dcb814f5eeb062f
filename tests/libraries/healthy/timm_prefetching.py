"""timm's loader, which prefetches on a stream and keeps its workers over all epochs."""

import os

import torch
from timm.data import create_dataset, create_loader
from torchvision.transforms import ToPILImage

if __name__ == "__main__":
    for n in range(64):
        os.makedirs(f"pictures/{n % 2}", exist_ok=True)
        ToPILImage()(torch.rand(3, 40, 40 + n)).save(f"pictures/{n % 2}/{n}.png")
    loader = create_loader(
        create_dataset("", "pictures"), (3, 32, 32), 8, is_training=True, re_prob=0.25, num_workers=2,
        auto_augment="rand-m9-n2", use_multi_epochs_loader=True, device=torch.device("cuda"),
    )  # fmt: skip
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 2, 32), torch.nn.Flatten()).cuda()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for _ in range(300):
        for images, labels in loader:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()
