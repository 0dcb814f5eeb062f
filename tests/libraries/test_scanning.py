"""A scan of the data that trainers feed to their models."""

from ..support import indexes_of


def test_a_trainers_training_and_evaluation_data(job):
    job.script("""
        import datasets, transformers
        def row(seed, length=12):
            ids = np.random.default_rng(seed).integers(5, 99, length).tolist()
            return {"input_ids": ids, "labels": list(ids)}
        train, held_out = [row(n) for n in range(200)], [row(n) for n in range(195, 240)]
        train[101]["input_ids"][1], held_out[30] = 100, row(0, 40)
        def pad(rows):
            padded = lambda name, value: torch.nn.utils.rnn.pad_sequence([torch.tensor(r[name]) for r in rows], True, value)
            return {"input_ids": padded("input_ids", 0), "labels": padded("labels", -100)}
        sizes = dict(vocab_size=100, n_positions=32, n_embd=8, n_layer=1, n_head=2)
        transformers.Trainer(
            transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes)),
            transformers.TrainingArguments("out", gradient_accumulation_steps=4, report_to=[]),
            data_collator=pad,
            train_dataset=datasets.Dataset.from_list(train),
            eval_dataset=datasets.Dataset.from_list(held_out),
        ).train()
    """)
    result = job.scan()
    assert sorted(result.alarms()) == ["sample-invalid", "sample-invalid", "split-overlap"]
    errors = result.findings("sample-invalid")
    assert sorted((f["severity"], indexes_of(f)) for f in errors) == [
        ("error", [30]),
        ("error", [101]),
    ]
    assert indexes_of(result.finding("split-overlap")) == [0, 1, 2, 3, 4]


def test_validation_data_that_lightning_has_tried_before_training(job):
    job.script("""
        import lightning
        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.layer = torch.nn.Linear(8, 3)
            def training_step(self, batch):
                return torch.nn.functional.cross_entropy(self.layer(batch[0]), batch[1])
            validation_step = training_step
            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), 0.1)
        rows, labels = torch.randn(300, 8), torch.arange(300) % 3
        labels[290] = 3
        train, held_out = TensorDataset(rows[:250], labels[:250]), TensorDataset(rows[240:], labels[240:])
        trainer = lightning.Trainer(devices=1, logger=False)
        trainer.fit(Model(), DataLoader(train, 10, shuffle=True), DataLoader(held_out, 10))
    """)
    result = job.scan()
    assert result.alarms() == ["sample-invalid", "split-overlap"]
    assert (result.status, indexes_of(result.finding("sample-invalid"))) == (1, [50])
