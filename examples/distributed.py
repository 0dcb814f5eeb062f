"""A job for several GPUs with planted faults, for scripts/demo. Each is marked FAULT."""

import os

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler


def main():
    gpu = int(os.environ["LOCAL_RANK"])
    torch.cuda.set_device(gpu)
    dist.init_process_group("nccl")
    points = torch.linspace(0, 1, 40_000).view(-1, 4)
    loader = DataLoader(points, 16, sampler=DistributedSampler(points))
    model = DistributedDataParallel(torch.nn.Linear(4, 1).cuda(), device_ids=[gpu])
    optimizer, step = torch.optim.SGD(model.parameters(), lr=0.01), 0
    for epoch in range(100):
        loader.sampler.set_epoch(epoch)
        for batch in loader:
            optimizer.zero_grad()
            loss = model(batch.cuda()).square().mean()
            loss.backward()
            optimizer.step()
            step += 1
            if step % 5000 == 0 and dist.get_rank() == 0:
                dist.all_reduce(loss)  # FAULT: on one rank only, and first at step 5000
                print(step, loss.item() / dist.get_world_size())
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
