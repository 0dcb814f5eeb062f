"""fix prints a patch that it has tried."""

from ..support import FORK_ONLY


def test_set_epoch(job):
    job.script("""
        def train(batches, model):
            for i, batch in enumerate(batches):
                model(batch).sum().backward()

        data, model = Numbers(400), torch.nn.Linear(2, 1)
        loader = DataLoader(data, 4, sampler=DistributedSampler(data, 1, 0))
        for epoch in range(9):
            train(loader, model)
    """)
    result = job.run("fix", "--rehearse", *FORK_ONLY, "--workers", "0", "train.py")
    assert "+    loader.sampler.set_epoch(epoch)\n" in result.stdout, result
