"""Two models and two optimizers under DDP, one of them frozen in turn.

Launch: deepspeed --num_gpus 2
"""

import argparse

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--local_rank", type=int, required=True)
    gpu = parser.parse_args().local_rank
    torch.cuda.set_device(gpu)
    dist.init_process_group("nccl")
    points = torch.linspace(0, 1, 4000).view(-1, 2)
    loader = DataLoader(points, 16, sampler=DistributedSampler(points), drop_last=True)
    forger = DistributedDataParallel(torch.nn.Linear(2, 2).cuda(), device_ids=[gpu])
    critic = DistributedDataParallel(torch.nn.Linear(2, 1).cuda(), device_ids=[gpu])
    forging, judging = (torch.optim.Adam(model.parameters()) for model in (forger, critic))
    for epoch in range(200):
        loader.sampler.set_epoch(epoch)
        for real in loader:
            fake = forger(torch.randn(16, 2, device="cuda"))
            critic.requires_grad_(True)
            judging.zero_grad()
            (critic(fake.detach()).mean() - critic(real.cuda()).mean()).backward()
            judging.step()
            critic.requires_grad_(False)
            forging.zero_grad()
            (-critic(fake).mean()).backward()
            forging.step()
