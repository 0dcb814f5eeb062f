"""A Paddle stream that splits itself among its workers."""

import numpy as np
import paddle


class Stream(paddle.io.IterableDataset):
    def __iter__(self):
        worker = paddle.io.get_worker_info()
        for n in range(worker.id, 600, worker.num_workers) if worker else range(600):
            yield {"x": np.full(4, n / 600, "float32")}


if __name__ == "__main__":
    loader = paddle.io.DataLoader(Stream(), batch_size=8, num_workers=2, use_shared_memory=False)
    model = paddle.nn.Linear(4, 1)
    optimizer = paddle.optimizer.SGD(parameters=model.parameters())
    for _ in range(5):
        for batch in loader():
            model(batch["x"]).square().mean().backward()
            optimizer.step()
            optimizer.clear_grad()
