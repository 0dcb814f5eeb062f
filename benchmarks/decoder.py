"""A decoder with 6.7 billion parameters under DDP, with validation and a checkpoint."""

import os

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

WIDTH, DEPTH, WORDS, LENGTH = 4096, 32, 32000, 2048


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.before_attention, self.before_mlp = nn.RMSNorm(WIDTH), nn.RMSNorm(WIDTH)
        self.heads = nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.joining = nn.Linear(WIDTH, WIDTH, bias=False)
        self.widening = nn.Linear(WIDTH, 2 * 11008, bias=False)
        self.narrowing = nn.Linear(11008, WIDTH, bias=False)

    def forward(self, state: torch.Tensor) -> torch.Tensor:
        heads = self.heads(self.before_attention(state)).unflatten(2, (-1, 128)).transpose(1, 2)
        attended = functional.scaled_dot_product_attention(*heads.chunk(3, 1), is_causal=True)
        state = state + self.joining(attended.transpose(1, 2).flatten(2))
        gate, value = self.widening(self.before_mlp(state)).chunk(2, -1)
        return state + self.narrowing(functional.silu(gate) * value)


def loader(count: int) -> DataLoader:
    rows = TensorDataset(torch.randint(WORDS, (count, LENGTH + 1), dtype=torch.int16))
    return DataLoader(rows, 2, sampler=DistributedSampler(rows), num_workers=2)


def main() -> None:
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")
    torch.manual_seed(0)
    training, held_out = loader(8000), loader(400)
    blocks = [Block() for _ in range(DEPTH)]
    layers = nn.Sequential(nn.Embedding(WORDS, WIDTH), *blocks, nn.Linear(WIDTH, WORDS, bias=False))
    model = nn.parallel.DistributedDataParallel(layers.to("cuda", torch.bfloat16))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5)

    def loss_of(tokens: torch.Tensor) -> torch.Tensor:
        tokens = tokens.cuda().long()
        scores = model(tokens[:, :-1]).flatten(0, 1).float()
        return functional.cross_entropy(scores, tokens[:, 1:].flatten())

    for epoch in range(3):
        training.sampler.set_epoch(epoch)
        for (tokens,) in training:
            loss_of(tokens).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        total = torch.zeros((), device="cuda")
        with torch.no_grad():
            for (tokens,) in held_out:
                total += loss_of(tokens)
        dist.all_reduce(total)
        if dist.get_rank() == 0:
            print(epoch, total.item())
            torch.save([layers.state_dict(), optimizer.state_dict()], "last.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
