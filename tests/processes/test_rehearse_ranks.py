"""rehearse: faults among ranks."""

import socket

import pytest

from ..rehearsals import rehearse_forked_ranks, rehearse_ranks
from ..support import text_of


def test_a_healthy_job_with_everything_that_looks_like_a_fault(job):
    result = rehearse_ranks(
        job,
        """
        import contextlib, filelock, threading
        net = nn.Sequential(nn.Linear(2, 4), nn.BatchNorm1d(4))
        net.spare = nn.Identity()
        model, losses, first, updates = DDP(net), [], 0, 0
        optimizer = sgd(model)
        if os.path.exists("last.pt"):
            weights, first, updates = torch.load("last.pt")
            net.load_state_dict(weights)
        for epoch in range(first, 90):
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
            if rank == 0 and epoch == 0 and not os.path.exists("last.pt"):
                # Longer than the other rank may be idle before it is suspected of hanging.
                threading.Event().wait(6)
            if (epoch + 1) % 30 == 0 and rank == 0:
                torch.save([net.state_dict(), epoch + 1, updates], "last.pt")
            torch.save(losses[-1].item(), f"loss-{rank}.pt")
            with filelock.FileLock("seen.lock"):
                open("seen.txt", "w").write(str(epoch))
            os.makedirs(os.environ["XDG_CACHE_HOME"], exist_ok=True)
            np.savetxt(os.environ["XDG_CACHE_HOME"] + "/fonts", [1])
            dist.barrier()
        """,
        "--world-size",
        "20",
    )
    result.assert_passes()
    run = result.report["run"]
    assert run["ranks"] == "2 of 20 ranks rehearsed"
    assert "updates = 1000" in run["reached"] and "epoch + 1 = 30" in run["reached"]
    assert run["resumed"].startswith("from last.pt\nas in the unbroken run: weights")
    assert "the branch at train.py" in result.not_examined
    assert result.finding("unsynced-batchnorm")["severity"] == "note"


def test_faults_that_do_not_stop_the_job(job):
    result = rehearse_ranks(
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
    result = rehearse_forked_ranks(job, body)
    assert result.alarms() == ["collective-mismatch"], result
    assert all(word in text_of(result.finding("collective-mismatch")) for word in words), result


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
