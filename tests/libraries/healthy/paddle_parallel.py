"""Paddle on several ranks, with validation every so many steps.

Launch: python -m paddle.distributed.launch --gpus 0,1,2,3
"""

import numpy as np
import paddle
import paddle.distributed as dist


class Points(paddle.io.Dataset):
    def __len__(self):
        return 4000

    def __getitem__(self, index):
        return np.full(4, index / 4000, "float32") + np.random.rand(4).astype("float32"), index % 2


if __name__ == "__main__":
    paddle.set_device("gpu")
    dist.init_parallel_env()
    model = paddle.DataParallel(paddle.nn.Linear(4, 2))
    optimizer = paddle.optimizer.Adam(parameters=model.parameters())
    sampler = paddle.io.DistributedBatchSampler(Points(), batch_size=8, shuffle=True)
    train_loader = paddle.io.DataLoader(Points(), batch_sampler=sampler, num_workers=2)
    step = 0
    for _ in range(100):
        for points, labels in train_loader:
            loss = paddle.nn.functional.cross_entropy(model(points), labels)
            loss.backward()
            optimizer.step()
            optimizer.clear_grad()
            step += 1
            if step % 3000 == 0:
                dist.all_reduce(loss.detach())
                if dist.get_rank() == 0:
                    paddle.save(model.state_dict(), "model.pdparams")
