"""A scan holds the samples to the limits of the model, and tries the extremes on it."""

import textwrap

import pytest

from ..support import HEADER, indexes_of

LANGUAGE = """
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

class Made(Dataset):
    def __init__(self, make, count=203):
        self.make, self.count = make, count
    def __len__(self):
        return self.count
    def __getitem__(self, i):
        return self.make(i)

def tokens(i, length=None):
    return torch.randint(1, 50, (length or 5 + i % 20,), generator=torch.Generator().manual_seed(i))

def pad(rows):
    return {
        "ids": pad_sequence([r["ids"] for r in rows], True),
        "labels": pad_sequence([r["labels"] for r in rows], True, -100),
    }

class Speller(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places, self.head = nn.Embedding(50, 4), nn.Embedding(32, 4), nn.Linear(4, 50)
    def forward(self, ids):
        return self.head(self.words(ids) + self.places(torch.arange(ids.shape[1], device=ids.device)))

def train(loader, model, loss):
    optimizer = torch.optim.SGD(model.cuda().parameters(), 0.1)
    for batch in loader:
        optimizer.zero_grad()
        loss(model, batch).backward()
        optimizer.step()

def spelling(model, batch):
    return F.cross_entropy(model(batch["ids"].cuda()).transpose(1, 2), batch["labels"].cuda())

def row(ids, labels=None):
    return {"ids": ids, "labels": ids.clamp(1, 49) if labels is None else labels}

"""


def scan(job, text, *options):
    job.write("train.py", LANGUAGE + textwrap.dedent(text), HEADER)
    return job.scan(*options)


def test_each_limit_names_its_samples_and_its_layer(job):
    result = scan(
        job,
        """
        def make(i):
            ids = tokens(i, {70: 33, 71: 90, 72: 32}.get(i))
            ids[2] = {20: 50, 21: 77}.get(i, ids[2])
            labels = ids.clamp(max=49)
            labels[1] = {40: -1}.get(i, labels[1])
            return row(ids, torch.full_like(ids, -100) if i == 150 else labels)
        train(DataLoader(Made(make), 4, shuffle=True, collate_fn=pad), Speller(), spelling)
        """,
        *("--evidence", job.root / "evidence.json"),
    )
    assert job.run("report", job.root / "evidence.json").findings() == result.findings()
    expected = {
        "an index above the range of Speller.words": ("error", [20, 21]),
        "a label below the range of cross_entropy": ("error", [40]),
        "too long in batch['ids'] for Speller.places": ("error", [70, 71]),
        "only masked labels": ("warning", [150]),
    }
    for title, outcome in expected.items():
        finding = result.finding("sample-invalid", about=title)
        assert (finding["severity"], indexes_of(finding)) == outcome
    assert len(result.alarms()) == len(expected)


def test_a_healthy_job_says_what_was_learnt_and_tried(job):
    result = scan(
        job,
        "train(DataLoader(Made(lambda i: row(tokens(i))), 4, collate_fn=pad), Speller(), spelling)",
    )
    result.assert_passes()
    limits = result.report["loaders"][0]["scan"]["limits"]
    assert {(x["field"], x["kind"], x["high"], x["ignore_index"]) for x in limits} == {
        ("batch['ids']", "index", 49, None),
        ("batch['labels']", "class", 49, -100),
        ("batch['ids']", "length", 32, None),
    }
    assert "the longest" in result.report["run"]["dealt"] and not result.not_examined


def test_masked_labels_are_an_error_where_they_fill_a_batch(job):
    result = scan(
        job,
        """
        make = lambda i: row(tokens(i), torch.full_like(tokens(i), -100) if i == 150 else None)
        train(DataLoader(Made(make), 1, shuffle=True), Speller(), spelling)
        """,
    )
    finding = result.finding("sample-invalid")
    assert (finding["severity"], indexes_of(finding)) == ("error", [150])


@pytest.mark.parametrize(("wrong", "status"), [(11, 1), (10, 0)])
def test_labels_that_the_job_shifts_are_judged_as_they_arrive(job, wrong, status):
    result = scan(
        job,
        f"""
        labels = torch.arange(5000) % 9 + 1
        labels[4321] = {wrong}
        loader = DataLoader(TensorDataset(torch.rand(5000, 3), labels), 8, shuffle=True)
        train(loader, nn.Linear(3, 10), lambda m, b: F.cross_entropy(m(b[0].cuda()), b[1].cuda() - 1))
        """,
    )
    assert result.status == status
    assert [indexes_of(f) for f in result.findings("sample-invalid")] == [[4321]] * status


def test_a_suspect_that_the_model_takes_is_no_fault(job):
    scan(
        job,
        """
        def make(i):
            ids = tokens(i, 200 if i == 99 else None)
            ids[0] = 60 if i == 120 else ids[0]
            return row(ids)
        def loss(model, batch):
            ids = batch["ids"][:, :32]
            if ids.max() >= 50:
                ids = ids % 50
            return spelling(model, {"ids": ids, "labels": batch["labels"][:, :32]})
        train(DataLoader(Made(make), 4, shuffle=True, collate_fn=pad), Speller(), loss)
        """,
    ).assert_passes()


def test_a_limit_that_cannot_be_read_does_not_hide_another(job):
    result = scan(
        job,
        """
        def make(i):
            ids = tokens(i, 9)
            ids[2] = 50 if i == 150 else ids[2]
            return row(ids, tokens(i, 9).to_sparse() if i == 150 else None)
        train(DataLoader(Made(make), 1), Speller(), spelling)
        """,
    )
    assert indexes_of(result.finding("sample-invalid", about="Speller.words")) == [150]
    assert result.not_examined.count("batch['labels'] of some samples") == 1


def test_a_last_batch_of_one_is_tried(job):
    result = scan(
        job,
        """
        model = nn.Sequential(nn.Linear(2, 4), nn.BatchNorm1d(4))
        train(DataLoader(Numbers(201), 8, shuffle=True), model, lambda m, b: m(b.cuda()).sum())
        """,
    )
    finding = result.finding("sample-invalid", about="last batch, of 1")
    assert result.status == 1 and "drop_last" in str(finding["fix"])
