"""rehearse: faults among ranks."""

import socket
import textwrap

import pytest

from .support import FORK_ONLY, text_of

RANKS = """
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

dist.init_process_group("gloo")
rank, data = dist.get_rank(), Numbers(400)
sampler = DistributedSampler(data)
loader = DataLoader(data, 4, sampler=sampler)

def step(model, optimizer, batch):
    optimizer.zero_grad()
    model(batch / 400).square().mean().backward()
    optimizer.step()

def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.01)
"""


def rehearse(job, body, *options):
    return job.script(RANKS + textwrap.dedent(body)).rehearse("--workers", "0", *options)


def test_a_healthy_job_with_everything_that_looks_like_a_fault(job):
    result = rehearse(
        job,
        """
        import contextlib, filelock, threading
        net = nn.Sequential(nn.Linear(2, 4), nn.BatchNorm1d(4))
        net.spare = nn.Identity()
        model, losses, updates = DDP(net), [], 0
        optimizer = sgd(model)
        if os.path.exists("last.pt"):
            net.load_state_dict(torch.load("last.pt"))
        for epoch in range(90):
            sampler.set_epoch(epoch)
            for i, batch in enumerate(loader):
                with contextlib.nullcontext() if (i + 1) % 5 == 0 else model.no_sync():
                    losses.append(model(batch / 400).square().mean())
                    losses[-1].backward()
                if (i + 1) % 5 == 0:
                    optimizer.step()
                    optimizer.zero_grad()
                    updates += 1
                    if rank == 0 and updates % 1000 == 0:
                        with torch.no_grad():
                            [net(batch) for batch in DataLoader(data, 8)]
                if i > 80:
                    print("late")
            if rank == 0 and epoch == 0:
                threading.Event().wait(6)
            if (epoch + 1) % 30 == 0 and rank == 0:
                torch.save(net.state_dict(), "last.pt")
            torch.save(losses[-1].item(), f"loss-{rank}.pt")
            with filelock.FileLock("seen.lock"):
                open("seen.txt", "w").write(str(epoch))
            os.makedirs(os.environ["XDG_CACHE_HOME"], exist_ok=True)
            np.savetxt(os.environ["XDG_CACHE_HOME"] + "/fonts", [1])
            dist.barrier()
        """,
        "--world-size",
        "64",
    )
    result.assert_passes()
    result.assert_ran_to_its_end()
    run = result.report["run"]
    assert run["ranks"] == "2 of 64 ranks rehearsed"
    assert "updates = 1000" in run["reached"] and "epoch + 1 = 30" in run["reached"]
    assert run["resumed"] == "from last.pt"
    assert "the branch at train.py" in result.not_examined
    assert result.finding("unsynced-batchnorm")["severity"] == "note"


def test_faults_that_do_not_stop_the_job(job):
    result = rehearse(
        job,
        """
        model, scale = DDP(nn.Linear(2, 1)), nn.Parameter(torch.ones(1))
        optimizer = torch.optim.SGD([*model.parameters(), scale], lr=0.01)
        for epoch in range(10):
            for batch in loader:
                step(lambda x: model(x) * scale, optimizer, batch)
            open("log.json", "w").write("{}")
        """,
    )
    assert sorted(result.alarms()) == ["missing-set-epoch", "rank-write-race", "ranks-diverge"]
    assert "No DistributedDataParallel covers it" in text_of(result.finding("ranks-diverge"))
    assert "log.json" in result.finding("rank-write-race")["title"]


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("if rank: dist.all_reduce(torch.ones(1))", ["all_reduce of [1] float32", "has ended"]),
        ("dist.broadcast(torch.ones(rank + 1), 0)", ["different arguments", "[2] float32"]),
        ("dist.recv(torch.ones(1), 1 - rank)", ["wait for each other", "recv"]),
        (
            "model = DDP(nn.BatchNorm1d(2))\nif rank == 0: model(torch.ones(2, 2))\ndist.barrier()",
            ["buffer broadcast", "model.module"],
        ),
    ],
    ids=["one rank", "sizes", "deadlock", "buffers"],
)
def test_collective_mismatch(job, body, words):
    result = rehearse(job, body)
    assert result.alarms() == ["collective-mismatch"], result
    assert all(word in text_of(result.finding("collective-mismatch")) for word in words), result


UNEVEN = """
    import contextlib
    model = DDP(nn.Linear(2, 1))
    optimizer = sgd(model)
    mine = DataLoader(Subset(data, range(rank, {count}, 2)), {batch})
    with {context}:
        for batch in mine:
            step(model, optimizer, batch)
    dist.barrier()
"""


def test_uneven_batches_on_the_real_ranks_only(job):
    body = UNEVEN.format(count=400, batch=2, context="contextlib.nullcontext()")
    result = rehearse(job, body, "--world-size", "64")
    assert result.alarms() == ["uneven-batches"], result
    assert "4 on ranks 0-15" in text_of(result.finding("uneven-batches"))


def test_join_is_healthy(job):
    rehearse(job, UNEVEN.format(count=9, batch=1, context="model.join()")).assert_passes()


@pytest.mark.parametrize("is_allowed", [False, True])
def test_a_parameter_that_one_rank_does_not_use(job, is_allowed):
    result = rehearse(
        job,
        f"""
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.body, self.head = nn.Linear(2, 2), nn.Linear(2, 1, bias=False)
            def forward(self, x):
                return self.head(self.body(x)) if rank else self.body(x)

        model = DDP(Net(), find_unused_parameters={is_allowed})
        optimizer = sgd(model)
        for batch in loader:
            step(model, optimizer, batch)
        """,
    )
    titles = [f["title"] for f in result.findings() if f["severity"] != "note"]
    assert titles == ([] if is_allowed else ["head.weight gets no gradient"]), result


def test_a_sharded_model_does_not_diverge(job):
    result = rehearse(
        job,
        """
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard
        model = fully_shard(nn.Linear(2, 4).cuda(rank), mesh=init_device_mesh("cuda", (2,)))
        optimizer = sgd(model)
        for batch in loader:
            step(model, optimizer, batch.cuda(rank))
        """,
    )
    result.assert_passes()
    result.assert_ran_to_its_end()


BINDING = """
    import torch.distributed as dist
    {before}
    dist.init_process_group("nccl")
    {after}
    dist.all_reduce(torch.ones(1).cuda())
"""
BY_LOCAL_RANK = "torch.cuda.set_device(int(os.environ['LOCAL_RANK']))"


@pytest.mark.parametrize(
    ("before", "after", "severity", "words"),
    [
        ("", "", "error", "all use cuda:0"),
        ("", f"dist.barrier(); {BY_LOCAL_RANK}", "warning", "before they have chosen"),
        ("", "torch.cuda.set_device(dist.get_rank())", "error", "global rank"),
        ("", "torch.cuda.set_device(dist.get_rank() % torch.cuda.device_count())", None, ""),
        (BY_LOCAL_RANK, "dist.barrier()", None, ""),
    ],
    ids=["device 0", "late", "global rank", "modulo", "local rank"],
)
def test_device_binding(job, before, after, severity, words):
    job.script(BINDING.format(before=before, after=after))
    line = "torchrun --nnodes 2 --nproc-per-node 2 train.py"
    result = job.run("rehearse", *FORK_ONLY, "--", *line.split())
    found = [(f["check"], f["severity"], words in f["title"]) for f in result.findings()]
    assert found == ([("device-binding", severity, True)] if severity else []), result


def test_a_port_in_use_and_a_missing_variable(job):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        result = job.script(f"""
            def main(rank):
                torch.distributed.init_process_group("gloo", "tcp://127.0.0.1:{port}", rank=rank, world_size=2)
                os.environ["WORLD_SIZE"]

            torch.multiprocessing.start_processes(main, nprocs=2, start_method="fork")
        """).rehearse()
    assert result.alarms() == ["launch-config"] * 2, result
    assert f"port {port}" in result.stdout and "need WORLD_SIZE" in result.stdout


def test_a_script_that_can_run_alone_is_rehearsed_on_two_ranks(job):
    result = job.script("""
        if "RANK" in os.environ:
            torch.distributed.init_process_group("gloo")
            torch.distributed.barrier()
    """).rehearse()
    result.assert_passes()
    assert result.report["run"]["ranks"] == "2 ranks rehearsed"


@pytest.mark.parametrize("is_shared", [False, True], ids=["on rank 0", "broadcast"])
def test_stopping_early(job, is_shared):
    result = rehearse(
        job,
        f"""
        def fit(model, train_loader):
            optimizer, scores = sgd(model), []
            for epoch in range(100):
                sampler.set_epoch(epoch)
                for batch in train_loader:
                    step(model, optimizer, batch)
                scores.append(0.5)
                should_stop = torch.tensor(int(rank == 0 and scores.count(max(scores)) > 2))
                if {is_shared}:
                    dist.broadcast(should_stop, 0)
                if should_stop:
                    break
            dist.barrier()

        fit(DDP(nn.Linear(2, 1)), DataLoader(data, 4, sampler=sampler))
        """,
    )
    assert result.alarms() == ["collective-mismatch"] * (not is_shared), result
    assert "train_loader" in [loader["name"] for loader in result.report["loaders"]]


def test_a_job_that_counts_steps_and_starts_its_loaders_anew(job):
    result = rehearse(
        job,
        """
        told = DataLoader(data, 4, sampler=DistributedSampler(data))
        untold = DataLoader(data, batch_sampler=BatchSampler(sampler, 4, True))
        model, first, second = DDP(nn.Linear(2, 1)), iter(told), iter(untold)
        optimizer = sgd(model)
        for done in range(10**6):
            try:
                labelled = next(first)
            except StopIteration:
                told.sampler.set_epoch(done)
                first = iter(told)
                labelled = next(first)
            try:
                unlabelled = next(second)
            except StopIteration:
                second = iter(untold)
                unlabelled = next(second)
            step(model, optimizer, labelled + unlabelled)
        """,
    )
    assert result.alarms() == ["missing-set-epoch"], result
    assert "untold.batch_sampler.sampler.set_epoch" in text_of(result.finding("missing-set-epoch"))


def test_optimizers_that_come_and_go_are_not_mixed_up(job):
    body = """
        import gc
        for fold in ("a", "b", "c"):
            model = DDP(nn.Linear(2, 2))
            optimizer = sgd(model)
            for batch in loader:
                noise = torch.randn(4, 2, requires_grad=True)
                attack = torch.optim.SGD([noise], lr=1)
                noise.square().sum().backward()
                attack.step()
                step(model, optimizer, batch + noise.detach())
            sampler.set_epoch(ord(fold))
            del model, optimizer
            gc.collect()
    """
    rehearse(job, body).assert_passes()


def test_several_unwrapped_models_that_are_stepped_at_one_line_diverge(job):
    body = """
        torch.manual_seed(0)
        model, heads = DDP(nn.Linear(2, 2)), [nn.Linear(2, 1) for _ in range(3)]
        optimizers = [sgd(part) for part in (model, *heads)]
        for batch in loader:
            features = model(batch / 400)
            sum(head(features).square().mean() for head in heads).backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
    """
    assert set(rehearse(job, body).alarms()) == {"ranks-diverge"}


def test_coalesced_collectives_are_matched(job):
    body = """
        dist.all_reduce_coalesced([torch.ones(2), torch.ones(3)])
        dist.all_reduce_coalesced([torch.ones(2), torch.ones(3 + rank)])
    """
    finding = rehearse(job, body).finding("collective-mismatch")
    assert "3 + rank" in finding["source"]


SPLIT_MODELS = {
    "tensor": """
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.tensor import parallel
        plan = {"0": parallel.ColwiseParallel(), "1": parallel.RowwiseParallel()}
        model = nn.Sequential(nn.Linear(2, 4), nn.Linear(4, 2))
        optimizer = sgd(parallel.parallelize_module(model, init_device_mesh("cpu", (2,)), plan))
        for batch in DataLoader(data, 4):
            step(model, optimizer, batch)
    """,
    "mesh": """
        from torch.distributed.device_mesh import init_device_mesh
        init_device_mesh("cpu", (2,), mesh_dim_names=("tp",))
        optimizer = sgd(model := nn.Linear(2, 1 + rank))
        for batch in DataLoader(data, 4):
            step(model, optimizer, batch)
    """,
    "pipeline": """
        from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
        optimizer = sgd(part := nn.Linear(2, 2))
        stage = PipelineStage(part, rank, 2, torch.device("cpu"))
        schedule = ScheduleGPipe(stage, 2, loss_fn=nn.MSELoss())
        for batch in DataLoader(data, 4):
            optimizer.zero_grad()
            schedule.step(target=batch / 400) if rank else schedule.step(batch / 400)
            optimizer.step()
    """,
}


@pytest.mark.parametrize("kind", SPLIT_MODELS)
def test_ranks_that_share_a_model_take_the_same_data(job, kind):
    result = rehearse(job, SPLIT_MODELS[kind])
    result.assert_passes()
    assert result.finding("duplicate-samples")["severity"] == "note"


def test_a_mesh_of_replicas_must_split_its_data(job):
    body = SPLIT_MODELS["mesh"].replace('"tp"', '"dp"').replace("1 + rank", "1")
    assert "duplicate-samples" in rehearse(job, body).alarms()


def test_batched_transfers_are_matched(job):
    body = """
        operation = dist.P2POp(dist.irecv if rank else dist.isend, torch.ones(2 + rank), 1 - rank)
        dist.batch_isend_irecv([operation])[0].wait()
    """
    assert "from rank 0 to 1" in text_of(rehearse(job, body).finding("collective-mismatch"))


TRANSFERS = """
    two, five = torch.ones(2), torch.ones(5)
    if rank:
        sent = [dist.isend(two, 0, tag=1), dist.isend(five, 0, tag=2)]
        [work.wait() for work in sent]
    else:
        {receives}
"""


@pytest.mark.parametrize(
    "receives",
    [
        "dist.recv(five, 1, tag=2), dist.recv(two, 1, tag=1)",
        "dist.recv(two, tag=1), dist.recv(five, 1, tag=2)",
    ],
    ids=["by tag", "from anyone"],
)
def test_transfers_need_not_be_received_in_order_or_by_sender(job, receives):
    result = rehearse(job, TRANSFERS.format(receives=receives))
    result.assert_passes()
    result.assert_ran_to_its_end()


def test_transfers_with_one_tag_must_agree(job):
    result = rehearse(job, TRANSFERS.format(receives="dist.recv(five, 1, tag=1)"))
    assert "tag 1" in text_of(result.finding("collective-mismatch"))


@pytest.mark.parametrize(
    "average",
    [
        "[dist.all_reduce(p.data.div_(2)) for p in model.parameters()]",
        "PeriodicModelAverager(1).average_parameters(model.parameters())",
    ],
    ids=["by hand", "averager"],
)
def test_local_sgd_drifts_between_its_averages(job, average):
    body = f"""
        from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
        optimizer = sgd(model := DDP(nn.Linear(2, 1)))
        for n, batch in enumerate(loader):
            with model.no_sync():
                step(model, optimizer, batch)
            if n % 10 == 9:
                {average}
    """
    result = rehearse(job, body)
    result.assert_passes()
    assert result.finding("ranks-diverge")["severity"] == "note"
