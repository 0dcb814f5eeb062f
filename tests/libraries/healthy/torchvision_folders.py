"""ImageFolder with augmentation, on ranks made by mp.spawn, in mixed precision."""

import os

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler
from torchvision import datasets, transforms


def train(gpu, world):
    torch.cuda.set_device(gpu)
    dist.init_process_group("nccl", "tcp://127.0.0.1:23456", rank=gpu, world_size=world)
    steps = [
        transforms.RandomResizedCrop(16),
        transforms.RandomHorizontalFlip(),
        transforms.ToTensor(),
    ]
    pictures = datasets.ImageFolder("pictures", transforms.Compose(steps))
    sampler = DistributedSampler(pictures)
    loader = DataLoader(
        pictures, 4, sampler=sampler, num_workers=1, pin_memory=True, persistent_workers=True
    )
    net = torch.nn.Sequential(
        torch.nn.Conv2d(3, 2, 16), torch.nn.Flatten(), torch.nn.BatchNorm1d(2)
    ).cuda(gpu)
    model = torch.nn.parallel.DistributedDataParallel(net, device_ids=[gpu])
    optimizer = torch.optim.SGD(model.parameters(), 0.01, 0.9)
    scaler = torch.amp.GradScaler()
    for epoch in range(90):
        sampler.set_epoch(epoch)
        for images, labels in loader:
            with torch.autocast("cuda"):
                loss = torch.nn.functional.cross_entropy(model(images.cuda(gpu)), labels.cuda(gpu))
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()


if __name__ == "__main__":
    for n in range(64):
        os.makedirs(f"pictures/{n % 2}", exist_ok=True)
        transforms.ToPILImage()(torch.rand(3, 20 + n, 30)).save(f"pictures/{n % 2}/{n}.jpg")
    gpus = torch.cuda.device_count()
    torch.multiprocessing.spawn(train, (gpus,), gpus)
