"""Other ways in which data reaches a model, in a scan and in a rehearsal."""

import textwrap

import pytest

from ..processes.test_scan_model import LANGUAGE, scan
from ..support import HEADER, indexes_of

TOO_LONG = "make = lambda i: row(tokens(i, 40 if i == 150 else None))\n"


def only_error(result):
    (finding,) = [f for f in result.findings() if f["severity"] != "note"]
    assert (finding["check"], finding["severity"]) == ("sample-invalid", "error"), result
    return finding


def test_a_table_of_positions_that_is_sliced(job):
    text = """
        class Waves(Speller):
            def __init__(self):
                super().__init__()
                self.register_buffer("waves", torch.rand(1, 30, 4))
            def forward(self, ids):
                return self.head(self.words(ids) + self.waves[:, : ids.shape[1]])
        train(DataLoader(Made(make), 4, shuffle=True, collate_fn=pad), Waves(), spelling)
        """
    finding = only_error(scan(job, TOO_LONG + textwrap.dedent(text)))
    assert (indexes_of(finding), finding["evidence"]["layer"]) == ([150], "Waves.waves")


def test_texts_that_the_collate_function_turns_into_tokens(job):
    result = scan(
        job,
        """
        texts = ["word " * (40 if i == 150 else 3 + i % 9) for i in range(200)]
        encode = lambda texts: pad([row(tokens(0, len(text.split()))) for text in texts])
        train(DataLoader(texts, 4, shuffle=True, collate_fn=encode), Speller(), spelling)
        """,
    )
    assert indexes_of(only_error(result)) == [150]


def test_a_stream(job):
    text = """
        class Rows(IterableDataset):
            def __iter__(self):
                return map(make, range(200))
        train(DataLoader(Rows(), 4, collate_fn=pad), Speller(), spelling)
        """
    assert indexes_of(only_error(scan(job, TOO_LONG + textwrap.dedent(text)))) == [150]


@pytest.mark.parametrize("trained", ["loader", "DataLoader(loader.dataset, 8, collate_fn=pad)"])
def test_data_that_was_peeked_at_before_the_model_was_built(job, trained):
    text = f"""
        loader = DataLoader(Made(make), 4, collate_fn=pad)
        print(next(iter(loader)))
        model = Speller()
        train({trained}, model, spelling)
        """
    result = scan(job, TOO_LONG + textwrap.dedent(text))
    assert indexes_of(only_error(result)) == [150]
    assert result.report["loaders"][0]["scan"]["scanned"] == 203


def test_validation_data_is_held_to_the_same_limits(job):
    text = """
        val_loader = DataLoader(Made(make), 4, collate_fn=pad)
        others = Made(lambda i: row(tokens(1000 + i)))
        train(DataLoader(others, 4, shuffle=True, collate_fn=pad), Speller(), spelling)
        """
    finding = only_error(scan(job, TOO_LONG + textwrap.dedent(text)))
    assert (indexes_of(finding), finding["evidence"]["loaders"]) == ([150], ["val_loader"])


def test_a_loop_that_fetches_ahead_and_a_sampler_of_its_own(job):
    text = """
        def ahead(loader):
            waiting = []
            for batch in loader:
                waiting.append({name: field.cuda() for name, field in batch.items()})
                if len(waiting) > 5:
                    yield waiting.pop(0)
        groups = [[i, i + 100] for i in range(100)]
        train(ahead(DataLoader(Made(make), batch_sampler=groups, collate_fn=pad)), Speller(), spelling)
        """
    assert indexes_of(only_error(scan(job, TOO_LONG + textwrap.dedent(text)))) == [150]


def test_a_loss_that_counts_the_tokens_of_several_batches(job):
    text = """
        model, loader = Speller().cuda(), iter(DataLoader(Made(make), 4, collate_fn=pad))
        while window := [batch for _, batch in zip(range(4), loader)]:
            count = sum(batch["labels"].ne(-100).sum() for batch in window)
            for batch in window:
                (spelling(model, batch) / count).backward()
        """
    assert indexes_of(only_error(scan(job, TOO_LONG + textwrap.dedent(text)))) == [150]


def test_a_suspect_that_passes_does_not_clear_another(job):
    result = scan(
        job,
        """
        def make(i):
            ids = tokens(i, 9)
            ids[{50: -1, 101: 4}.get(i, 0)] = 50 if i in (50, 101) else 1
            return row(ids)
        loss = lambda m, b: spelling(m, {"ids": b["ids"][:, :-1], "labels": b["labels"][:, 1:]})
        train(DataLoader(Made(make), 4, shuffle=True), Speller(), loss)
        """,
    )
    assert indexes_of(only_error(result)) == [101]


def test_samples_and_batches_that_the_job_never_meets(job):
    result = scan(
        job,
        TOO_LONG
        + """
groups = [[i, i + 1] for i in range(0, 100, 2)] + [[100]]
model = Speller().cuda()
for step, batch in enumerate(DataLoader(Made(make), batch_sampler=groups, collate_fn=pad)):
    spelling(model, batch).backward()
""",
    )
    result.assert_passes()


def test_each_column_of_a_table_has_its_own_limit(job):
    result = scan(
        job,
        """
        pairs = torch.stack([torch.arange(3000) % 10, torch.arange(3000) % 500], 1)
        pairs[2500, 0] = 10
        model = nn.ModuleDict({"users": nn.Embedding(10, 4), "goods": nn.Embedding(500, 4)})
        loss = lambda m, b: (m.users(b.cuda()[:, 0]) * m.goods(b.cuda()[:, 1])).sum()
        train(DataLoader(pairs, 8, shuffle=True), model, loss)
        """,
    )
    assert indexes_of(only_error(result)) == [2500]


@pytest.mark.parametrize("shifted", ["ids + starts", "starts[None] + ids", "ids.add_(starts)"])
def test_columns_that_share_a_table_by_their_offsets(job, shifted):
    result = scan(
        job,
        f"""
        pairs = torch.stack([torch.arange(3000) % 10, torch.arange(3000) % 500], 1)
        pairs[2500, 1], pairs[2600, 0] = 500, -1
        starts = torch.tensor([0, 10]).cuda()
        def loss(model, ids):
            ids = ids.cuda()
            return model({shifted}).sum()
        train(DataLoader(pairs, 8, shuffle=True), nn.Embedding(510, 4), loss)
        """,
    )
    found = [(f["severity"], indexes_of(f)) for f in result.findings("sample-invalid")]
    assert sorted(found) == [("error", [2500]), ("error", [2600])] and len(result.alarms()) == 2


@pytest.mark.parametrize("joined", ["torch.cat(texts)", "pad_sequence(texts, True, -1)"])
def test_the_targets_of_ctc(job, joined):
    result = scan(
        job,
        f"""
        def make(i):
            text = tokens(i)
            text[3] = {{100: 49, 150: 50}}.get(i, text[3])
            return text
        def collate(texts):
            return torch.rand(60, len(texts), 3), {joined}, [len(text) for text in texts]
        def loss(model, batch):
            frames, texts, lengths = batch
            chances = model(frames.cuda()).log_softmax(2)
            return F.ctc_loss(chances, texts.cuda(), [60] * len(lengths), lengths)
        train(DataLoader(Made(make), 4, shuffle=True, collate_fn=collate), nn.Linear(3, 50), loss)
        """,
    )
    (limit,) = result.report["loaders"][0]["scan"]["limits"]
    assert (limit["layer"], limit["kind"], limit["high"]) == ("ctc_loss", "class", 49)
    assert indexes_of(only_error(result)) == [150]


@pytest.mark.parametrize("skips", [False, True])
def test_a_buffer_of_positions_is_whole_again_after_a_suspect(job, skips):
    result = scan(
        job,
        TOO_LONG
        + f"""
model, places = Speller().cuda(), torch.arange(200).cuda()
for ids in DataLoader(Made(lambda i: make(i)["ids"]), 1, shuffle=True):
    ids = ids.cuda()
    loss = (model.words(ids) + model.places(places[: ids.shape[1]])).sum()
    if ids.shape[1] <= 32:
        print("whole" if places.tolist() == list(range(200)) else "spoilt", flush=True)
    if not ({skips} and ids.shape[1] > 32):
        loss.backward()
""",
        "-v",
    )
    assert indexes_of(only_error(result)) == [150]
    assert result.stderr.count("whole") > 2 and "spoilt" not in result.stderr


def test_labels_that_index_a_tensor(job):
    result = scan(
        job,
        """
        loader = DataLoader(Made(lambda i: (torch.rand(3), 5 if i == 99 else i % 5), 200), 8)
        loss = lambda m, b: -m(b[0].cuda()).log_softmax(1)[torch.arange(8), b[1]].mean()
        train(loader, nn.Linear(3, 5), loss)
        """,
    )
    assert indexes_of(only_error(result)) == [99]


def test_masks_with_an_ignored_value(job):
    result = scan(
        job,
        """
        def make(i):
            mask = torch.full((8, 8), i % 5, dtype=torch.uint8)
            mask[0] = 255
            mask[1, 1] = 9 if i == 77 else 0
            return torch.rand(3, 8, 8), mask
        loss = lambda m, b: F.cross_entropy(m(b[0].cuda()), b[1].cuda().long(), ignore_index=255)
        train(DataLoader(Made(make), 4, shuffle=True), nn.Conv2d(3, 5, 1), loss)
        """,
    )
    assert indexes_of(only_error(result)) == [77]


def test_labels_that_are_masked_at_random_are_no_fault(job):
    scan(
        job,
        """
        def mask(rows):
            batch = pad(rows)
            is_kept = torch.rand(batch["ids"].shape) < 0.3
            is_kept[0, 0] |= len(rows) > 1
            return {**batch, "labels": batch["labels"].masked_fill(~is_kept, -100)}
        train(DataLoader(Made(lambda i: row(tokens(i)), 800), 8, collate_fn=mask), Speller(), spelling)
        """,
    ).assert_passes()


def test_a_rare_form_with_no_rule_is_tried(job):
    result = scan(
        job,
        """
        make = lambda i: {"x": torch.rand(3), "boxes": torch.rand(0 if i == 150 else 1 + i % 3, 4)}
        def loss(model, batch):
            return sum((model(r["x"].cuda()) - r["boxes"].cuda()).max() for r in batch)
        train(DataLoader(Made(make), 4, shuffle=True, collate_fn=list), nn.Linear(3, 4), loss)
        """,
    )
    assert indexes_of(only_error(result)) == [150]


def test_a_wrong_padding_value_in_the_very_first_batch(job):
    result = scan(
        job,
        """
        collate = lambda rows: {**pad(rows), "labels": pad_sequence([r["labels"] for r in rows], True, -1)}
        train(DataLoader(Made(lambda i: row(tokens(i))), 4, collate_fn=collate), Speller(), spelling)
        """,
    )
    assert result.status == 1 and "is given -1" in result.stdout


def test_what_fails_after_the_first_step_whatever_the_batch_is_not_the_scans(job):
    result = scan(
        job,
        """
        steps = iter([1])
        loss = lambda model, batch: spelling(model, batch) * next(steps)
        train(DataLoader(Made(lambda i: row(tokens(i))), 4, collate_fn=pad), Speller(), loss)
        """,
    )
    result.assert_passes()
    assert "extreme batches" in result.not_examined


def test_a_batch_that_the_script_leaves_is_not_blamed_for_its_shutdown(job):
    result = scan(
        job,
        """
        import atexit, os
        atexit.register(os.abort)
        model = Speller()
        loader = DataLoader(Made(lambda i: row(tokens(i))), 4, collate_fn=pad)
        for step, batch in enumerate(loader):
            if step == 2:
                break
            F.cross_entropy(model(batch["ids"]).transpose(1, 2), batch["labels"]).backward()
        """,
    )
    result.assert_passes()
    assert "extreme batch" in str(result.report["not_examined"])


def test_a_loop_that_counts_on_the_length_of_a_short_epoch(job):
    text = """
        loader = DataLoader(Made(lambda i: row(tokens(i)), 8), 4, collate_fn=pad)
        losses, steps = torch.zeros(len(loader)), iter(range(99))
        def loss(model, batch):
            losses[next(steps)] = 0
            return spelling(model, batch)
        train(loader, Speller(), loss)
        """
    scan(job, text).assert_passes()


def test_data_that_is_closed_when_a_script_ends_without_training(job):
    scan(
        job,
        """
        model = nn.Linear(2, 1)
        with open(__file__) as file:
            for batch in DataLoader(Made(lambda i: torch.ones(2) * file.fileno()), 4):
                model(batch)
        """,
    ).assert_passes()


def test_num_classes_overrides_what_the_loss_takes(job):
    text = """
        loader = DataLoader(Made(lambda i: (torch.rand(3), 7 if i == 99 else i % 5), 200), 8)
        train(loader, nn.Linear(3, 10), lambda m, b: F.cross_entropy(m(b[0].cuda()), b[1].cuda()))
        """
    assert indexes_of(only_error(scan(job, text, "--num-classes", "5"))) == [99]


def test_a_model_too_large_to_run_here(job):
    text = """
        model = Speller()
        model.head = nn.Sequential(nn.Linear(4, 60_000), nn.Linear(60_000, 60_000), nn.Linear(60_000, 50))
        train(DataLoader(Made(make), 4, shuffle=True, collate_fn=pad), model, spelling)
        """
    result = scan(job, TOO_LONG + textwrap.dedent(text))
    assert indexes_of(only_error(result)) == [150]
    assert result.report["run"]["values"] != "real"


RANKS = """
import torch.distributed as dist
dist.init_process_group("nccl")
torch.cuda.set_device(dist.get_rank())
def wrapped(model):
    return nn.parallel.DistributedDataParallel(model.cuda())
def shared(data, size, **options):
    return DataLoader(data, size, sampler=DistributedSampler(data), **options)
"""


@pytest.mark.parametrize("length", [40, 30])
def test_ranks_go_on_together_to_try_a_suspect(job, length):
    text = f"""
        make = lambda i: row(tokens(i, {length} if i == 150 else None))
        train(shared(Made(make), 4, collate_fn=pad), wrapped(Speller()), spelling)
        """
    result = scan(job, RANKS + textwrap.dedent(text), "--nproc", "2")
    assert [indexes_of(f) for f in result.findings("sample-invalid")] == [[150]] * (length > 32)
    assert (result.status, result.not_examined) == (int(length > 32), "")


def test_a_last_batch_of_one_on_each_rank(job):
    text = """
        model = wrapped(nn.Sequential(nn.Linear(2, 4), nn.BatchNorm1d(4)))
        train(shared(Numbers(162), 8), model, lambda m, b: m(b.cuda()).sum())
        """
    assert (
        "last batch"
        in only_error(scan(job, RANKS + textwrap.dedent(text), "--nproc", "2"))["title"]
    )


def rehearse(job, text, *options):
    job.write("train.py", LANGUAGE + textwrap.dedent(text), HEADER)
    return job.rehearse("--workers", "0", *options)


@pytest.mark.parametrize("finds_unused", [False, True])
def test_a_rehearsal_deals_a_rare_form_to_one_rank(job, finds_unused):
    text = f"""
        class Captions(nn.Module):
            def __init__(self):
                super().__init__()
                self.text, self.vision = nn.Linear(3, 1), nn.Linear(5, 1)
            def forward(self, rows):
                seen = [self.vision(r["picture"].cuda()) for r in rows if r["picture"] is not None]
                return sum(self.text(r["text"].cuda()) for r in rows) + sum(seen)
        make = lambda i: {{"text": torch.ones(3), "picture": None if i == 777 else torch.ones(5)}}
        model = nn.parallel.DistributedDataParallel(Captions().cuda(), find_unused_parameters={finds_unused})
        train(shared(Made(make, 1000), 1, collate_fn=list), model, lambda m, b: m(b).sum())
        """
    result = rehearse(job, RANKS + textwrap.dedent(text), "--nproc", "2")
    if finds_unused:
        result.assert_passes()
        assert "sample 777" in result.report["run"]["dealt"]
    else:
        assert indexes_of(result.finding("unused-parameters")) == [777]


def test_a_rehearsal_meets_the_longest_sample(job):
    text = "train(DataLoader(Made(make, 2000), 4, collate_fn=pad), Speller(), spelling)"
    assert indexes_of(rehearse(job, TOO_LONG + text).finding("late-crash")) == [150]


def test_the_forecast_is_for_the_largest_batch(job):
    result = rehearse(
        job,
        """
        make = lambda i: torch.ones(4000 if i == 900 else 10, 8)
        collate = lambda rows: pad_sequence(rows, True)
        model = nn.Sequential(nn.Linear(8, 64), nn.Tanh())
        train(DataLoader(Made(make, 1000), 4, collate_fn=collate), model, lambda m, b: m(b.cuda()).sum())
        """,
    )
    assert result.report["device_memory"]["peak_bytes"] > 4 * 4000 * 64 * 4


def test_a_last_batch_does_not_upset_the_steps_of_a_rehearsal(job):
    rehearse(
        job,
        """
        state = []
        def loss(model, batch):
            assert not state or state[-1] >= len(batch), "the hidden state is too small"
            state.append(len(batch))
            return model(batch.cuda()).mean() * 1e-6
        train(DataLoader(Numbers(801), 8), nn.Linear(2, 1), loss)
        """,
    ).assert_passes()


def test_limits_are_learnt_beside_a_real_device(job):
    text = """
        sys.modules["ddpdoctor.probe.integrations.torch.real_devices"].find = lambda torch: ("cuda", 1)
        """
    body = LANGUAGE.replace(".cuda()", "") + TOO_LONG
    body += "train(DataLoader(Made(make), 4, collate_fn=pad), Speller(), spelling)"
    job.write("train.py", "import sys" + textwrap.dedent(text) + HEADER + body)
    result = job.scan()
    assert (indexes_of(only_error(result)), result.report["run"]["devices"]) == (
        [150],
        "CUDA, real",
    )
