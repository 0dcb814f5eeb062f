"""What a rehearsal sees of how a model learns. Each job holds several cases, one after the other."""

import pytest

from ..support import text_of

TOOLS = """
from torch import nn

def network():
    return nn.Sequential(nn.Linear(2, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 1))

def loss_of(model):
    return model(torch.randn(8, 2)).square().mean()

def step(model, optimizer):
    optimizer.zero_grad()
    loss_of(model).backward()
    optimizer.step()

def adam(*models):
    return torch.optim.Adam([p for model in models for p in model.parameters() if p.requires_grad])
"""

FAULTY = """
def never_cleared(piling=network()):
    optimizer = adam(piling)
    for n in range(100):
        loss_of(piling).backward()
        optimizer.step()

def cleared_early(emptied=network()):
    optimizer = adam(emptied)
    for n in range(100):
        loss_of(emptied).backward()
        optimizer.zero_grad(set_to_none=False)
        optimizer.step()

def left_off(asleep=network()):
    optimizer = adam(asleep)
    for n in range(1, 1000):
        step(asleep, optimizer)
        if n % 100 == 0:
            asleep.eval()
            with torch.no_grad():
                loss_of(asleep)

def runs_out(model=network()):
    optimizer = adam(model)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=50_000)
    for epoch in range(51):
        for n in range(1000):
            step(model, optimizer)
            scheduler.step()

def replaced(renewed=network()):
    optimizer = adam(renewed)
    renewed[3] = nn.Linear(4, 1)
    for n in range(100):
        step(renewed, optimizer)

runs_out(), never_cleared(), cleared_early(), left_off(), replaced()
"""

HEALTHY = """
import copy

def adversarial(maker=nn.Linear(2, 2), critic=network()):
    for_maker, for_critic = adam(maker), adam(critic)
    for n in range(100):
        step(critic, for_critic)
        if n % 3 == 0:
            for_maker.zero_grad()
            critic(maker(torch.randn(8, 2))).mean().backward()
            for_maker.step()

def two_passes_and_a_teacher(student=network()):
    optimizer, teacher = adam(student), copy.deepcopy(student).eval()
    for n in range(100):
        for part in range(2):
            (loss_of(student) - loss_of(teacher).detach()).backward()
        optimizer.step()
        for ours, theirs in zip(student.parameters(), teacher.parameters()):
            ours.grad.data.zero_()
            theirs.data.lerp_(ours.data, 0.01)

def updated_by_hand(model=network()):
    optimizer = adam(model[0])
    for n in range(100):
        step(model, optimizer)
        for parameter in model[1:].parameters():
            parameter.data -= 0.01 * parameter.grad
            parameter.grad = None

def frozen_norms_and_masks(model=network()):
    optimizer = adam(model)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=999)
    for n in range(1, 1000):
        model.train()
        model[1].eval()
        scores = model(torch.randn(8, 2)).T.masked_fill(torch.arange(8) > 4, -torch.inf)
        optimizer.zero_grad()
        scores.softmax(1)[0, 0].backward()
        optimizer.step()
        scheduler.step()
        if n % 100 == 0:
            model.eval()
            with torch.no_grad():
                loss_of(model)

def with_a_closure_and_a_trace(model=nn.Linear(2, 1).cuda()):
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=3)
    torch.jit.trace(model, torch.ones(8, 2).cuda())
    def closure():
        optimizer.zero_grad()
        loss = model(torch.ones(8, 2).cuda()).square().mean()
        loss.backward()
        return loss
    for n in range(5):
        optimizer.step(closure)

def one_fold(model):
    optimizer = adam(model)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=100)
    for n in range(100):
        step(model, optimizer)
        scheduler.step()

def with_a_later_phase(model=network()):
    optimizer = adam(model)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=500)
    for n in range(1000):
        is_late = n >= 500
        step(model, optimizer)
        if not is_late:
            scheduler.step()

def with_a_schedule_that_counts(model=network(), calls=[]):
    optimizer = adam(model)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: calls.append(n) or 1)
    for n in range(5):
        step(model, optimizer)
        scheduler.step()
    assert len(calls) == 6

def skipping_a_nan(model=network()):
    optimizer = adam(model)
    for n in range(5):
        loss = loss_of(model) * (torch.nan if n == 2 else 1)
        loss.backward()
        if not loss.isfinite():
            optimizer.zero_grad()
        optimizer.step()
        optimizer.zero_grad()

for fold in range(5):
    one_fold(network())
with_a_later_phase(), with_a_schedule_that_counts(), with_a_closure_and_a_trace(), adversarial()
two_passes_and_a_teacher(), updated_by_hand(), frozen_norms_and_masks()
skipping_a_nan()
"""
VALUES = pytest.mark.parametrize("values", ["--no-shape-only", "--shape-only"])


@VALUES
def test_faults_that_need_no_values(job, values):
    result = job.script(TOOLS + FAULTY).rehearse(values)
    assert len(result.alarms()) == 5, result
    assert "piling.0.weight" in text_of(result.finding("stale-gradients", about="not cleared"))
    assert "emptied.0.weight" in text_of(result.finding("stale-gradients", about="before"))
    assert "asleep.2 (Dropout)" in text_of(result.finding("trains-in-eval-mode"))
    assert "renewed.3.weight" in text_of(result.finding("untrained-parameters"))
    assert result.finding("late-crash")["evidence"]["step"] == 50_001


@VALUES
def test_what_only_looks_like_them(job, values):
    result = job.script(TOOLS + HEALTHY).rehearse(values)
    result.assert_passes()
    assert result.findings() == [], result


@pytest.mark.parametrize(
    ("loss", "operation", "indexes"),
    [
        ("(model(batch) * 0).sqrt().sum()", "SqrtBackward0", [0, 1, 2, 3]),
        ("model(batch).sum()", "addmm", [6]),
    ],
    ids=["in a gradient", "in a sample"],
)
def test_the_origin_of_a_nan(job, loss, operation, indexes):
    result = job.script(f"""
        class Spoilt(Numbers):
            def __getitem__(self, i):
                return torch.ones(2) * (i - 6) / (i - 6)

        model = torch.nn.Linear(2, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for batch in DataLoader(Spoilt(), 4):
            loss = {loss}
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    """).rehearse("--workers", "0")
    finding = result.finding("loss-not-finite")
    assert finding["evidence"]["operation"] == operation and finding["source"] == f"loss = {loss}"
    assert finding["evidence"]["indexes"] == indexes and finding["severity"] == "error"
