"""A streaming Hugging Face dataset, shuffled and split by rank and worker.

Launch: torchrun --nproc-per-node 2
"""

import datasets
import torch
import torch.distributed as dist
from datasets.distributed import split_dataset_by_node
from torch.utils.data import DataLoader

if __name__ == "__main__":
    dist.init_process_group("gloo")
    table = datasets.Dataset.from_dict({"x": [[n / 800, 1.0] for n in range(800)]})
    stream = table.to_iterable_dataset(num_shards=8)
    stream = split_dataset_by_node(stream, dist.get_rank(), dist.get_world_size())
    stream = stream.shuffle(seed=0, buffer_size=20).with_format("torch")
    loader = DataLoader(stream, 10, num_workers=2)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for epoch in range(5):
        stream.set_epoch(epoch)
        for batch in loader:
            optimizer.zero_grad()
            model(batch["x"]).square().mean().backward()
            optimizer.step()
    dist.destroy_process_group()
