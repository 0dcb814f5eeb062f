"""A rehearsal finds how the job resumes, and compares what it then does."""

import pytest

from ..rehearsals import rehearse_ranks
from ..support import text_of

JOB = """
import argparse, time

torch.manual_seed(0)
model, first = torch.nn.Linear(2, 1), 0
optimizer = torch.optim.Adam(model.parameters())
scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, total_iters=50)
parts = dict(model=model, optimizer=optimizer, scheduler=scheduler)
parser = argparse.ArgumentParser()
parser.add_argument({option})
path = parser.parse_args().path
if path:
    saved = torch.load(path)
    assert "first" in saved, "it is finished"
    for name in {restored}:
        parts[name].load_state_dict(saved[name])
    torch.set_rng_state(saved["generator"])
    first = saved["first"]
folder = f"run {{time.time_ns()}}"
os.mkdir(folder)
for step in range(first, 100_000):
    model(torch.randn(4, 2)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    scheduler.step()
    if step % 1000 == 999:
        state = {{name: part.state_dict() for name, part in parts.items()}}
        state.update(first=step + 1, generator=torch.get_rng_state(), extra={extra})
        torch.save(model.state_dict(), f"{{folder}}/weights.pt")
        torch.save(state, f"{{folder}}/last.pt")
torch.save({{"model": model.state_dict()}}, f"{{folder}}/last.pt")
"""
ALL = "weights, optimizer state, learning rate, step count, data"


def script(option='"--resume", dest="path"', restored="parts", extra="None"):
    return JOB.format(option=option, restored=restored, extra=extra)


@pytest.mark.parametrize(
    ("option", "options"),
    [
        ('"--resume", dest="path", nargs="?", const=True, default=False', []),
        ('"--go-on", dest="path"', ["--resume-args", "--go-on {checkpoint}"]),
    ],
)
def test_the_same_job_from_a_file_that_its_end_overwrites(job, option, options):
    result = job.script(script(option)).rehearse(*options)
    result.assert_passes()
    used, compared = result.report["run"]["resumed"].splitlines()
    assert used.count("/last.pt") == 2 and compared.endswith(ALL) and not result.findings(), result


@pytest.mark.parametrize("values", ["--no-shape-only", "--shape-only"])
def test_what_is_lost(job, values):
    result = job.script(script(restored='["model"]')).rehearse(values)
    finding = result.finding("resume-differs")
    assert finding["evidence"]["lost"] == ["optimizer state", "learning rate"], result
    assert "the warm-up starts again" in text_of(finding)


def test_the_object_that_is_refused(job):
    result = job.script(script(extra="[1, parser.parse_args()]")).rehearse()
    fix = result.finding("resume-failure")["fix"]["summary"]
    assert "checkpoint['extra'][1] (argparse.Namespace)" in fix and result.status == 1, result


def test_arguments_that_name_a_file_from_the_end(job):
    text = script() + 'torch.save(state, "final.pt")'
    result = job.script(text).rehearse("--resume-args=--resume=final.pt")
    result.assert_passes()
    assert result.report["run"]["resumed"] == "from final.pt, with --resume=final.pt", result


REMOVING = """
import argparse

parser = argparse.ArgumentParser()
parser.add_argument("--resume")
path, model = parser.parse_args().resume, torch.nn.Linear(2, 1)
if path is not None:
    model.load_state_dict(torch.load(path))
model(torch.ones(2)).backward()
torch.optim.SGD(model.parameters()).step()
torch.save(model.state_dict(), "last.pt")
os.remove("last.pt")
"""


def test_a_job_that_leaves_no_checkpoint_is_given_none(job):
    result = job.script(REMOVING).rehearse("--resume-args", "--resume={checkpoint}")
    result.assert_passes()
    assert "it read no checkpoint" in result.not_examined and "Error" not in result.not_examined


@pytest.mark.parametrize("is_faulty", [True, False])
def test_a_distributed_checkpoint(job, is_faulty):
    body = f"""
        import torch.distributed.checkpoint as dcp
        from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

        model = DDP(nn.Linear(2, 1))
        optimizer, state = torch.optim.Adam(model.parameters()), {{"first": 0}}
        if os.path.exists("saved"):
            state["model"], state["adam"] = get_state_dict(model, optimizer)
            left_out = ["adam"] * {is_faulty}
            wanted = {{name: part for name, part in state.items() if name not in left_out}}
            dcp.load(wanted, checkpoint_id="saved")
            state.update(wanted)
            set_state_dict(
                model,
                optimizer,
                model_state_dict=state["model"],
                optim_state_dict=state["adam"],
            )
        for epoch in range(state["first"], 50):
            sampler.set_epoch(epoch)
            for batch in loader:
                step(model, optimizer, batch)
            state["model"], state["adam"] = get_state_dict(model, optimizer)
            dcp.save({{**state, "first": epoch + 1}}, checkpoint_id="saved")
    """
    result = rehearse_ranks(job, body)
    assert result.alarms() == ["resume-differs"] * is_faulty, result
    assert ("optimizer state" in result.report["run"]["resumed"]) != is_faulty, result


SEEDED_EPOCHS = """
import random
import numpy

class Shuffling(Sampler):
    def __init__(self, generator):
        self.generator = generator
    def __len__(self):
        return 256
    def __iter__(self):
        order = list(range(256))
        self.generator.shuffle(order)
        return iter(order)

model, first = torch.nn.Linear(2, 1), 0
optimizer = torch.optim.SGD(model.parameters(), 1e-6)
if os.path.exists("last.pt"):
    weights, first = torch.load("last.pt")
    model.load_state_dict(weights)
for epoch in range(first, 50):
    orders = [
        DataLoader(Numbers(256), 4, shuffle=True, generator=torch.Generator().manual_seed(epoch)),
        DataLoader(Numbers(256), 4, sampler=Shuffling(random.Random(epoch))),
        DataLoader(Numbers(256), 4, sampler=Shuffling(numpy.random.default_rng(epoch))),
    ]
    for batches in zip(*orders):
        model(torch.cat(batches)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.save((model.state_dict(), epoch + 1), "last.pt")
"""


def test_examining_a_loader_leaves_its_seeded_order_as_it_is(job):
    result = job.script(SEEDED_EPOCHS).rehearse("--workers", "0")
    assert result.report["run"]["resumed"].endswith("data") and not result.findings(), result


def test_a_checkpoint_among_real_files_is_not_resumed_from(job, tmp_path):
    (real := tmp_path / "real").mkdir()
    text = SEEDED_EPOCHS.replace("last.pt", f"{real}/last.pt")
    result = job.script(text).rehearse("--workers", "0", "--allow-write", real)
    assert (real / "last.pt").exists() and result.status == 0, result
    assert "no checkpoint outside the folders of --allow-write" in result.not_examined, result
