"""The beginnings of the jobs that tests rehearse.

Each comes in the form that users write, and in one that spares seconds of imports.
"""

import textwrap

TRAINER = """
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

def train(batch=torch.ones(2)):
    optimizer.zero_grad()
    loss = model(batch).square().mean()
    loss.backward()
    optimizer.step()
    return loss.item()
"""

TRAINER_WITHOUT_OPTIMIZER = """
model = torch.nn.Linear(2, 1)

def train(batch=torch.ones(2)):
    model.zero_grad()
    loss = model(batch).square().mean()
    loss.backward()
    return loss.item()
"""

RANK_TOOLS = """
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

def step(model, optimizer, batch):
    optimizer.zero_grad()
    model(batch / 400).square().mean().backward()
    optimizer.step()

def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.01)
"""

RANK_START = """
dist.init_process_group("gloo"{meeting})
rank, data = dist.get_rank(), Numbers(400)
sampler = DistributedSampler(data)
loader = DataLoader(data, 4, sampler=sampler)
"""

FORKED_RANKS = """
{imports}

def main(number):
{body}

torch.multiprocessing.start_processes(main, nprocs=2, start_method="fork")
"""


def rehearse_loop(job, body, *options):
    return job.script(TRAINER + textwrap.dedent(body)).rehearse("--workers", "2", *options)


def rehearse_bare_loop(job, body, *options):
    """An optimizer imports torch's compiler, which takes nearly as long as torch itself."""
    script = TRAINER_WITHOUT_OPTIMIZER + textwrap.dedent(body)
    return job.script(script).rehearse("--workers", "2", *options)


def rehearse_ranks(job, body, *options):
    """Two ranks, which ddpdoctor starts."""
    script = RANK_TOOLS + RANK_START.format(meeting="") + textwrap.dedent(body)
    return job.script(script).rehearse("--workers", "0", "--nproc", "2", *options)


def rehearse_forked_ranks(job, body, *options):
    """Two ranks, which the script forks once it has imported what both need."""
    meeting = ', store=dist.FileStore("store", 2), rank=number, world_size=2'
    script = RANK_TOOLS + FORKED_RANKS.format(
        imports="import torch._dynamo" if "DDP(" in body or "sgd(" in body else "",
        body=textwrap.indent(RANK_START.format(meeting=meeting) + textwrap.dedent(body), "    "),
    )
    return job.script(script).rehearse("--workers", "0", *options)
