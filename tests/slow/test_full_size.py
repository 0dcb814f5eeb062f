"""Jobs at their full size: on several ranks, with what made-up values must not cause, and limits."""

import textwrap

import pytest

from ..support import HEADER
from .test_gpu_rules import AS_IF_REAL

MIB, GIB = 1 << 20, 1 << 30
LARGE = """
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F

def large():
    return nn.Sequential(*(nn.Linear(8192, 8192, bias=False) for _ in range(16)))  # 4 GiB

def train(model, optimizer, shape=(32, 8192)):
    optimizer.zero_grad()
    loss = model(torch.ones(shape, device="cuda")).mean()
    loss.backward()
    optimizer.step()
    return loss
"""
ON_RANKS = """
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl")
rank = dist.get_rank()
"""
ALONE = """
model = large().cuda()
optimizer = torch.optim.SGD(model.parameters())
"""


def script(job, *parts):
    return job.script("".join(map(textwrap.dedent, (LARGE, *parts))))


def on_eight(job, body, *options):
    line = ("--", "torchrun", "--nproc-per-node", "8", "train.py")
    return script(job, ON_RANKS, body).run("rehearse", *options, *line)


def test_ddp_counts_its_buckets_and_real_tensors_still_travel(job):
    body = """
    model = nn.parallel.DistributedDataParallel(large().cuda())
    optimizer = torch.optim.SGD(model.parameters())
    if os.path.exists("last.pt"):
        model.load_state_dict(torch.load("last.pt"))
    for step in range(100):
        dist.all_reduce(train(model, optimizer))
    features = torch.ones(1_000_000, device="cuda")
    dist.all_reduce(features)
    assert features[-1] == dist.get_world_size()
    if rank == 0:
        torch.save(model.state_dict(), "last.pt")
    """
    result = on_eight(job, body, "--gpu-memory", "10G")
    assert result.alarms() == ["device-memory"]
    finding = result.finding("device-memory")
    parts = finding["evidence"]["parts"]
    assert (finding["severity"], parts["parameters"], parts["gradients"]) == (
        "error",
        4 * GIB,
        8 * GIB,
    )
    assert "over 8 ranks" in finding["fix"]["summary"]
    assert result.report["run"]["resumed"] == "from last.pt"


@pytest.mark.parametrize(
    "sharding",
    [
        "[fsdp.fully_shard(part) for part in (*model, model)]",
        "model = fsdp.FullyShardedDataParallel(model, auto_wrap_policy=fsdp.wrap.ModuleWrapPolicy([nn.Linear]), device_id=rank)",
    ],
    ids=["fsdp2", "fsdp"],
)
def test_shards_are_those_of_the_real_size(job, sharding):
    body = f"""
    import torch.distributed.checkpoint as dcp
    from torch.distributed import fsdp
    from torch.distributed.checkpoint.state_dict import get_model_state_dict
    model = large()
    {sharding}
    optimizer = torch.optim.Adam(model.parameters())
    if os.path.exists("last"):
        dcp.load(get_model_state_dict(model), checkpoint_id="last")
    for step in range(3):
        train(model, optimizer)
    dcp.save(get_model_state_dict(model), checkpoint_id="last")
    """
    result = on_eight(job, body, "--gpu-memory", "6G")
    result.assert_passes()
    forecast, run = result.report["device_memory"], result.report["run"]
    assert forecast["world_size"] == 8 and 2 * GIB < forecast["peak_bytes"] < 4 * GIB
    assert "4 GiB, 1 kept" in run["saved"] and "resumed" in run


def test_unused_parameters_need_no_values(job):
    body = """
    model = large().cuda()
    model[0].spare = nn.Linear(4, 4).cuda()
    model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters())
    for step in range(3):
        train(model, optimizer)
    """
    result = script(job, ON_RANKS, body).rehearse("--nproc", "2", "--shape-only")
    assert result.alarms() == ["unused-parameters"]


def test_a_late_crash_stays_the_jobs(job):
    body = """
    for step in range(1, 10_000):
        loss = train(model, optimizer).item()
        if step % 5000 == 0:
            model(torch.ones(32, 8191, device="cuda"))
    """
    finding = script(job, ALONE, body).rehearse().finding("late-crash")
    assert (finding["severity"], finding["evidence"]["step"]) == ("error", 5000)


def test_a_job_that_needs_right_predictions_gets_them(job):
    body = """
    train(model, optimizer)
    guesses = model(torch.ones(32, 8192, device="cuda")).argmax(1)
    if (guesses == torch.full((32,), 8000, device="cuda")).any():
        best = "this one"
    print(best)
    """
    script(job, ALONE, body).rehearse().assert_passes()


def test_the_best_model_comes_to_be_saved(job):
    body = """
    best = train(model, optimizer).item()
    if train(model, optimizer).item() < best:
        torch.save(model.state_dict(), "best.pt")
    """
    assert script(job, ALONE, body).rehearse().report["run"]["saved"] == "best.pt: 4 GiB, 1 kept"


@pytest.mark.parametrize(
    "demand",
    [
        "if scores.std() < 1: raise RuntimeError('collapsed')",
        "sure = []\n    if scores.max() > 0.9:\n        sure.append(scores)\n    np.stack(sure)",
        "scores[scores > 0.9].max()",
    ],
)
def test_a_demand_on_made_up_values_is_no_finding(job, demand):
    body = f"""
    train(model, optimizer)
    scores = model(torch.ones(32, 8192, device="cuda")).detach().cpu().numpy()
    {demand}
    """
    result = script(job, ALONE, body).rehearse()
    assert (result.status, result.alarms()) == (3, [])
    assert "with made-up values" in result.not_examined


def test_a_copy_for_each_epoch_is_found_and_offloaded_activations_are_not_counted(job):
    body = """
    history, widen = [], nn.Linear(64, 8192).cuda()
    for epoch in range(100):
        for step in range(1000):
            with torch.autograd.graph.save_on_cpu():
                train(nn.Sequential(widen, model), optimizer, (32768, 64))  # 1 GiB for each of 16 layers
        history.append(model[0].weight.detach().clone())
    """
    result = script(job, ALONE, body).rehearse("--gpu-memory", "16G", "--steps", "6")
    finding = result.finding("device-memory")
    assert "256 MiB more stays on the device with each epoch" in finding["title"]
    assert finding["severity"] == "error" and finding["source"].startswith("history.append")


def test_features_that_were_made_up_are_no_faulty_dataset(job):
    body = """
    with torch.no_grad():
        features = large().cuda()(torch.randn(64, 8192, device="cuda")).cpu()
    data = TensorDataset(features)
    loader = DataLoader(data, 8, sampler=DistributedSampler(data, shuffle=False), num_workers=2)
    head = nn.parallel.DistributedDataParallel(nn.Linear(8192, 1).cuda())
    for (batch,) in loader:
        head(batch.cuda()).sum().backward()
    """
    script(job, ON_RANKS, body).rehearse("--nproc", "2", "--shape-only").assert_passes()


@pytest.mark.parametrize("command", ["check", "scan-dataset"])
def test_loaders_behind_a_large_model_are_examined(job, command):
    body = """
    model(torch.ones(32, 8192, device="cuda"))
    for batch in DataLoader(Numbers(), 4):
        train(model, optimizer)
    """
    options = ("--start-methods", "fork") * (command == "check")
    result = script(job, ALONE, body).run(command, *options, "train.py")
    result.assert_passes()
    assert result.report["run"]["values"].startswith("shape-only")


def test_real_values_can_be_insisted_on(job):
    body = """
    model = nn.Embedding(150_000, 1024)
    nn.init.ones_(model.weight)
    assert model.weight.sum() > 1e8
    model(torch.arange(4)).sum().backward()
    """
    result = script(job, body).rehearse("--no-shape-only")
    result.assert_passes()
    assert result.report["run"]["values"] == "real"


ATTENTION = """
from torch.nn.attention import SDPBackend, sdpa_kernel

def kept(bias=None, **options):
    heads = torch.ones(1, 8, 2048, 64, device="cuda", requires_grad=True)
    before = torch.cuda.memory_allocated()
    with torch.autocast("cuda", torch.bfloat16):
        mixed = F.scaled_dot_product_attention(heads, heads, heads, bias, **options)
        assert (mixed.dtype, mixed.softmax(-1).dtype) == (torch.bfloat16, torch.float32)
        assert (torch.ones(2, 2) @ torch.ones(2, 2)).dtype == torch.float32
    size = torch.cuda.memory_allocated() - before
    mixed.sum().backward()
    return size / (8 * 2048 * 2048)  # bytes for each score

assert kept() < 0.5 and kept(dropout_p=0.1) < 0.5
assert kept(torch.zeros(2048, 2048, device="cuda", requires_grad=True)) < 0.6
with sdpa_kernel(SDPBackend.MATH):
    assert 4 < kept() < 5 and 9 < kept(dropout_p=0.1) < 10
"""


def test_attention_keeps_what_the_gpus_kernel_would(job):
    script(job, ATTENTION).rehearse("--shape-only").assert_passes()


KEEPING = """
import collections

class Meter:
    def __init__(self):
        self.seen = {holder}

    def update(self, scores):
        self.seen.append(scores)

model, meter = nn.Linear(64, 8192).cuda(), Meter()
for epoch in range(100):
    for step in range(50):
        scores = model(torch.ones(64, 64, device="cuda"))
        scores.sum().backward()
        meter.update(scores.detach())  # 2 MiB
    {after_epoch}
"""


def test_what_is_kept_over_the_epochs_is_found_where_it_is_kept(job):
    body = KEEPING.format(holder="[]", after_epoch="")
    finding = script(job, body).rehearse("--gpu-memory", "4G").finding("device-memory")
    assert (finding["severity"], finding["source"]) == ("error", "self.seen.append(scores)")
    assert 2030 < finding["evidence"]["step"] < 2050


@pytest.mark.parametrize(
    ("holder", "after_epoch"),
    [
        ("[]", "meter.seen.clear()"),
        ("collections.deque(maxlen=500)", ""),
        ("[]", "del meter.seen[:-900]"),
    ],
)
def test_what_is_let_go_in_time_is_no_finding(job, holder, after_epoch):
    body = KEEPING.format(holder=holder, after_epoch=after_epoch)
    script(job, body).rehearse("--gpu-memory", "4G").assert_passes()


def test_batches_that_get_longer_are_no_pile(job):
    body = """
    model = nn.Linear(64, 8192).cuda()
    for step in range(100_000):
        scores = model(torch.ones(int(8 * step**0.7) + 1, 64, device="cuda"))
        scores.sum().backward()
    """
    result = script(job, body).rehearse("--gpu-memory", "4G")
    result.assert_passes()
    assert "is kept" not in result.report["run"]["memory"]


def test_checkpoints_are_counted_as_the_real_job_keeps_them(job):
    body = """
    for epoch in range(40):
        for step in range(1, 2001):
            train(model, optimizer)
            if step % 500 == 0:
                torch.save(model[0].state_dict(), f"e{epoch}-s{step}.pt")
        torch.save(model.state_dict(), "resnet50.pt")
        torch.save(model[:2].state_dict(), f"recent-{epoch}.pt")
        if os.path.exists(f"recent-{epoch - 1}.pt"):
            os.remove(f"recent-{epoch - 1}.pt")
    """
    saved = script(job, ALONE, body).rehearse().report["run"]["saved"].splitlines()
    assert [line.partition(": ")[2] for line in saved] == [
        "256 MiB, up to 160 kept, 40 GiB in all",
        "4 GiB, 1 kept",
        "512 MiB, 1 kept",
    ]


def test_checkpoints_are_counted_through_drafts_links_and_a_runs_own_folder(job):
    body = """
    os.makedirs("run-2031")
    for epoch in range(40):
        for step in range(20):
            train(model, optimizer)
        torch.save(model.state_dict(), "run-2031/draft.pt")
        os.replace("run-2031/draft.pt", "run-2031/last.pt")
        os.link("run-2031/last.pt", f"run-2031/e{epoch}.pt")
        os.mkdir(f"after-{epoch}")
        torch.save(model[: 4 if epoch else 1].state_dict(), f"after-{epoch}/draft.pt")
        os.replace(f"after-{epoch}/draft.pt", f"after-{epoch}/part.pt")
        if epoch < 5:
            torch.save(model.state_dict(), f"early-{epoch}.pt")
    """
    saved = script(job, ALONE, body).rehearse().report["run"]["saved"].splitlines()
    assert [line.partition(": ")[2] for line in saved] == [
        "4 GiB, 40 kept, 160 GiB in all",
        "1 GiB, 40 kept, 40 GiB in all",
        "4 GiB, 5 kept, 20 GiB in all",
        "4 GiB, 1 kept",
    ]


def test_a_runs_folder_is_no_checkpoint_though_it_is_filled_in_one_go(job):
    body = """
    os.makedirs("save/resnet50-lr0.5")
    for epoch in range(1, 1001):
        for step in range(20):
            train(model, optimizer)
        if epoch % 50 == 0:
            torch.save(model.state_dict(), f"save/resnet50-lr0.5/epoch_{epoch}.pt")
    torch.save(model.state_dict(), "save/resnet50-lr0.5/last.pt")
    """
    saved = script(job, ALONE, body).rehearse().report["run"]["saved"].splitlines()
    counts = [line.partition(": ")[2] for line in saved]
    assert counts == ["4 GiB, 20 kept, 80 GiB in all", "4 GiB, 1 kept"]


def test_beside_a_real_device_the_forecast_comes_from_the_stand_in(job):
    body = """
    is_real = not torch.cuda.is_available()  # this one cannot be used
    model = nn.Linear(8192, 8192) if is_real else large().cuda()
    model(torch.ones(8192, device=model.weight.device if is_real else "cuda")).sum().backward()
    """
    job.write("train.py", body, AS_IF_REAL + HEADER + LARGE)
    finding = job.rehearse("--gpu-memory", "6G").finding("device-memory")
    assert finding["evidence"]["peak_bytes"] == pytest.approx(8 * GIB, rel=0.01)


def test_ranks_with_made_up_peers_turn_shape_only_without_a_restart(job):
    body = """
    print("rank", rank, "of", dist.get_world_size(), "starts")
    model = nn.parallel.DistributedDataParallel(large().cuda())
    optimizer = torch.optim.SGD(model.parameters())
    for step in range(100):
        train(model, optimizer)
    """
    result = on_eight(job, body, "-v")
    result.assert_passes()
    assert result.stderr.count(" starts") == 4  # two at the real size, and two real ones
    assert "ranks 0, 7 of 8" in result.report["run"]["real size"]
