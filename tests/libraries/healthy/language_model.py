"""Step-based pre-training: an endless generator, micro-batches, and evaluation on rank 0."""

import os

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler

MICRO_BATCHES = 5


def endless(loader):
    epoch = 0
    while True:
        loader.sampler.set_epoch(epoch)
        yield from loader
        epoch += 1


def main():
    local = int(os.environ["LOCAL_RANK"])
    torch.cuda.set_device(local)
    dist.init_process_group("nccl")
    torch.manual_seed(1337 + dist.get_rank())
    text = torch.arange(80_000).view(-1, 8) % 50
    train_loader = DataLoader(text, 4, sampler=DistributedSampler(text))
    net = torch.nn.Sequential(torch.nn.Embedding(50, 8), torch.nn.Linear(8, 50)).to(local)
    optimizer, step = torch.optim.AdamW(net.parameters(), fused=True), 0
    if os.path.exists("last.pt"):
        saved = torch.load("last.pt", map_location=f"cuda:{local}")
        net.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        step = saved["step"]
    model = torch.nn.parallel.DistributedDataParallel(net, device_ids=[local])
    batches = endless(train_loader)
    while step < 600_000:
        if step % 2000 == 0 and step and dist.get_rank() == 0:
            with torch.no_grad():
                losses = torch.zeros(200)
                for k in range(200):
                    losses[k] = net(text[k].to(local)).logsumexp(-1).mean().item()
            torch.save(
                {"model": net.state_dict(), "optimizer": optimizer.state_dict(), "step": step},
                "last.pt",
            )
        for micro in range(MICRO_BATCHES):
            model.require_backward_grad_sync = micro == MICRO_BATCHES - 1
            tokens = next(batches).pin_memory().to(local, non_blocking=True)
            torch.nn.functional.cross_entropy(model(tokens).mT, tokens).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad(set_to_none=True)
        step += 1
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
