"""Tar shards that are shuffled, decoded and batched in the workers."""

import numpy as np
import torch
import webdataset as wds

if __name__ == "__main__":
    with wds.ShardWriter("shard-%02d.tar", maxcount=50) as writer:
        for n in range(200):
            picture = np.random.default_rng(n).integers(0, 255, (8, 8, 3), dtype=np.uint8)
            writer.write({"__key__": f"{n:04}", "png": picture, "cls": n % 3})
    shards = wds.WebDataset("shard-{00..03}.tar", shardshuffle=4, empty_check=False)
    shards = shards.shuffle(20).decode("torchrgb").to_tuple("png", "cls").batched(10)
    loader = wds.WebLoader(shards, batch_size=None, num_workers=2)
    model = torch.nn.Linear(192, 3)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(5):
        for images, labels in loader:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(images.flatten(1)), labels).backward()
            optimizer.step()
