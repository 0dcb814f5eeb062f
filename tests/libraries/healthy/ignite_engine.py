"""Engines and handlers, with validation every tenth epoch.

Launch: torchrun --nproc-per-node 2
"""

import ignite.distributed as idist
import torch
from ignite.engine import Events, create_supervised_evaluator, create_supervised_trainer
from ignite.metrics import Accuracy
from torch.utils.data import TensorDataset


def training(local_rank):
    torch.manual_seed(0)
    rows = TensorDataset(torch.randn(20000, 4), torch.arange(20000) % 3)
    train_loader = idist.auto_dataloader(rows, batch_size=16, shuffle=True)
    valid_loader = idist.auto_dataloader(rows, batch_size=64, shuffle=False)
    model = idist.auto_model(torch.nn.Linear(4, 3))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    loss, device = torch.nn.CrossEntropyLoss(), idist.device()
    trainer = create_supervised_trainer(model, optimizer, loss, device)
    evaluator = create_supervised_evaluator(model, {"accuracy": Accuracy()}, device)

    @trainer.on(Events.EPOCH_STARTED)
    def shuffle_anew():
        train_loader.sampler.set_epoch(trainer.state.epoch)

    @trainer.on(Events.EPOCH_COMPLETED(every=10))
    def validate():
        print(evaluator.run(valid_loader).metrics["accuracy"])

    trainer.run(train_loader, max_epochs=100)


if __name__ == "__main__":
    with idist.Parallel(backend="nccl") as parallel:
        parallel.run(training)
