"""Faults in learning that take several ranks, a stream, or a run that never steps."""

import pytest

from ..rehearsals import rehearse_forked_ranks, rehearse_ranks
from ..support import FORK_ONLY, text_of


@pytest.mark.parametrize(
    ("body", "why"),
    [
        ("optimizer.zero_grad(); loss.backward()", "no optimizer makes a step"),
        ("loss.detach().requires_grad_().backward(); optimizer.step()", "nothing that the optim"),
        (
            "optimizer.zero_grad(); scaler.scale((loss * 0).sqrt()).backward(); "
            "scaler.step(optimizer); scaler.update()",
            "the gradient scaler skips every step",
        ),
    ],
)
def test_no_weight_ever_changes(job, body, why):
    result = job.script(f"""
        def main():
            model, scaler = torch.nn.Linear(2, 1).cuda(), torch.amp.GradScaler()
            optimizer = torch.optim.SGD(model.parameters(), 0.1)
            for step in range(40):
                loss = model(torch.ones(2).cuda()).sum()
                {body}
        main()
    """).rehearse()
    assert why in text_of(result.finding("untrained-parameters")) and len(result.alarms()) == 1


@pytest.mark.parametrize("is_faulty", [True, False])
def test_ranks_without_a_loader(job, is_faulty):
    body = f"""
        torch.manual_seed({0 if is_faulty else "rank"})
        model = DDP(nn.Linear(2, 1))
        optimizer = sgd(model)
        for n in range(100):
            step(model, optimizer, torch.randn(4, 2))
    """
    assert rehearse_forked_ranks(job, body).alarms() == ["duplicate-samples"] * is_faulty


def test_streams_and_samplers_that_take_an_epoch(job):
    result = job.script("""
        import random

        class Stream(IterableDataset):
            def __init__(self, shuffles):
                self.epoch, self.shuffles = 0, shuffles
            def set_epoch(self, epoch):
                self.epoch = epoch
            def __iter__(self):
                order = random.Random(self.epoch * self.shuffles).sample(range(32), 32)
                return (torch.full((2,), float(n)) for n in order)

        class Counting(Sampler):
            epoch = 0
            def set_epoch(self, epoch):
                self.epoch = epoch
            def __len__(self):
                return 32
            def __iter__(self):
                assert self.epoch <= epoch, "only the job's own passes may count"
                yield from random.Random(self.epoch).sample(range(32), 32)
                self.epoch += 1

        model = torch.nn.Linear(2, 1)
        untold = DataLoader(Stream(True), 4)
        told = DataLoader(Stream(True), 4)
        fixed = DataLoader(Stream(False), 4)
        counting = DataLoader(Numbers(32), 4, sampler=Counting())
        for epoch in range(9):
            told.dataset.set_epoch(epoch)
            for loader in (untold, told, fixed, counting):
                for batch in loader:
                    model(batch).sum().backward()
    """).rehearse("--workers", "0")
    assert result.alarms() == ["missing-set-epoch"], result
    assert result.finding("missing-set-epoch")["fix"]["code"].startswith("untold.dataset.set_epoch")


def test_fix_clears_gradients_and_switches_back(job):
    job.script("""
        def validate(model):
            model.eval()
            with torch.no_grad():
                score = model(torch.ones(2))
            return score

        model = torch.nn.Sequential(torch.nn.Linear(2, 1), torch.nn.Dropout())
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step in range(1, 1000):
            model(torch.ones(2)).backward()
            optimizer.step()
            if step % 100 == 0:
                validate(model)
    """)
    result = job.run("fix", "--rehearse", *FORK_ONLY, "train.py")
    added = [line[1:].strip() for line in result.stdout.splitlines() if line.startswith("+ ")]
    assert added == ["model.train()", "optimizer.zero_grad()"], result
    assert [finding["fix"]["verified"] for finding in result.findings()] == [True, True], result


def test_fix_leaves_alone_what_it_cannot_be_sure_of(job):
    job.script("""
        def validate(model):
            model.eval()
            score = predict(model)

        @torch.no_grad()
        def predict(model):
            return model(torch.ones(2))

        maker = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Dropout())
        critic = torch.nn.Linear(2, 1)
        first, second = (torch.optim.SGD(each.parameters(), 0.1) for each in (critic, maker))
        for step in range(1, 1000):
            critic(torch.ones(2)).backward()
            first.step()
            second.zero_grad()
            critic(maker(torch.ones(2))).backward()
            second.step()
            if step % 100 == 0:
                validate(maker)
                predict(maker)
    """)
    result = job.run("fix", "--rehearse", *FORK_ONLY, "train.py")
    assert sorted(result.alarms()) == ["stale-gradients", "trains-in-eval-mode"], result
    assert not result.stdout and all("no patch" in text_of(each) for each in result.findings())


def test_a_set_that_gives_ids_and_one_that_only_orders_a_bag(job):
    body = """
        words = [f"word {n}" for n in range(64)]
        fixed = {word: n for n, word in enumerate(words)}
        loose = {word: n for n, word in enumerate(set(words))}
        for_bags = [([fixed[w] for w in {*words[n : n + 20]}],) for n in range(40)]
        for_ids = [(n, loose[word]) for n, word in enumerate(words)]
        bags = DataLoader(for_bags, 4, sampler=DistributedSampler(for_bags))
        ids = DataLoader(for_ids, 4, sampler=DistributedSampler(for_ids))
    """
    job.environment.pop("PYTHONHASHSEED", None)
    finding = rehearse_ranks(job, body).finding("sample-differs-by-rank")
    assert finding["evidence"]["loaders"] == ["ids"] and finding["evidence"]["fields"] == [1]
