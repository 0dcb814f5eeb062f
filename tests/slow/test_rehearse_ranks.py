"""rehearse: further faults among ranks, and healthy jobs that look like them."""

import pytest

from ..rehearsals import rehearse_forked_ranks, rehearse_ranks
from ..support import FORK_ONLY, text_of

UNEVEN = """
    import contextlib
    model = DDP(nn.Linear(2, 1))
    optimizer = sgd(model)
    mine = DataLoader(Subset(data, range(rank, {count}, dist.get_world_size())), {batch})
    with {context}:
        for batch in mine:
            step(model, optimizer, batch)
    dist.barrier()
"""


def test_uneven_batches_on_the_real_ranks_only(job):
    body = UNEVEN.format(count=400, batch=2, context="contextlib.nullcontext()")
    result = rehearse_ranks(job, body, "--world-size", "64")
    assert result.alarms() == ["uneven-batches"], result
    assert "4 on ranks 0-15" in text_of(result.finding("uneven-batches"))


def test_join_is_healthy(job):
    result = rehearse_forked_ranks(job, UNEVEN.format(count=9, batch=1, context="model.join()"))
    result.assert_passes()
    assert result.report["run"]["trained"] == "5 steps in 1 epoch"


@pytest.mark.parametrize("is_allowed", [False, True])
def test_a_parameter_that_one_rank_does_not_use(job, is_allowed):
    result = rehearse_forked_ranks(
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
    if is_allowed:
        result.assert_passes()


def test_a_sharded_model_does_not_diverge(job):
    result = rehearse_forked_ranks(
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


BINDING = """
    import torch.distributed as dist
    dist.init_process_group("nccl")
    {after}
    dist.all_reduce(torch.ones(1).cuda())
"""
BY_LOCAL_RANK = "torch.cuda.set_device(int(os.environ['LOCAL_RANK']))"


@pytest.mark.parametrize(
    ("after", "severity", "words"),
    [
        (f"dist.barrier(); {BY_LOCAL_RANK}", "warning", "before they have chosen"),
        ("torch.cuda.set_device(dist.get_rank())", "error", "global rank"),
        ("torch.cuda.set_device(dist.get_rank() % torch.cuda.device_count())", None, ""),
    ],
    ids=["late", "global rank", "modulo"],
)
def test_device_binding(job, after, severity, words):
    """The page's example has ranks that choose no device, and ranks that choose in time."""
    job.script(BINDING.format(after=after))
    line = "torchrun --nnodes 2 --nproc-per-node 2 train.py"
    result = job.run("rehearse", *FORK_ONLY, "--", *line.split())
    found = [
        (f["check"], f["severity"], words in f["title"])
        for f in result.findings()
        # Gloo's threads may abort a rank as Python shuts down.
        if (f["check"], f["severity"]) != ("late-crash", "note")
    ]
    assert found == ([("device-binding", severity, True)] if severity else []), result
    if severity is None:
        result.assert_passes()
        assert result.report["run"]["ranks"] == "2 of 4 ranks rehearsed"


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
    result = rehearse_forked_ranks(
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
    if is_shared:
        result.assert_passes()
    assert "train_loader" in [loader["name"] for loader in result.report["loaders"]]


def test_a_job_that_counts_steps_and_starts_its_loaders_anew(job):
    result = rehearse_forked_ranks(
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
    result = rehearse_forked_ranks(job, body)
    result.assert_passes()
    assert result.report["run"]["trained"] == "72 steps in 3 epochs"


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
    assert set(rehearse_forked_ranks(job, body).alarms()) == {"ranks-diverge"}


def test_coalesced_collectives_are_matched(job):
    body = """
        dist.all_reduce_coalesced([torch.ones(2), torch.ones(3)])
        dist.all_reduce_coalesced([torch.ones(2), torch.ones(3 + rank)])
    """
    finding = rehearse_forked_ranks(job, body).finding("collective-mismatch")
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
    result = rehearse_forked_ranks(job, SPLIT_MODELS[kind])
    result.assert_passes()
    assert result.finding("duplicate-samples")["severity"] == "note"


def test_a_mesh_of_replicas_must_split_its_data(job):
    body = SPLIT_MODELS["mesh"].replace('"tp"', '"dp"').replace("1 + rank", "1")
    assert "duplicate-samples" in rehearse_forked_ranks(job, body).alarms()


def test_batched_transfers_are_matched(job):
    body = """
        operation = dist.P2POp(dist.irecv if rank else dist.isend, torch.ones(2 + rank), 1 - rank)
        dist.batch_isend_irecv([operation])[0].wait()
    """
    assert "from rank 0 to 1" in text_of(
        rehearse_forked_ranks(job, body).finding("collective-mismatch")
    )


TRANSFERS = """
    two, five = torch.ones(2), torch.ones(5)
    if rank:
        sent = [dist.isend(two, 0, tag=1), dist.isend(five, 0, tag=2)]
        [work.wait() for work in sent]
    else:
        {receives}
"""


def test_transfers_need_not_be_received_in_order_or_by_sender(job):
    by_tag = TRANSFERS.format(receives="dist.recv(five, 1, tag=2), dist.recv(two, 1, tag=1)")
    from_anyone = TRANSFERS.format(receives="dist.recv(two, tag=1), dist.recv(five, 1, tag=2)")
    rehearse_forked_ranks(job, f"{by_tag}    dist.barrier(){from_anyone}").assert_passes()


def test_transfers_with_one_tag_must_agree(job):
    result = rehearse_forked_ranks(job, TRANSFERS.format(receives="dist.recv(five, 1, tag=1)"))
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
    result = rehearse_forked_ranks(job, body)
    result.assert_passes()
    assert result.finding("ranks-diverge")["severity"] == "note"
