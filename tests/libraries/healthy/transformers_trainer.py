"""Fine-tuning with Trainer: a mapped dataset, padding, evaluation and checkpoints.

Launch: torchrun --nproc-per-node 2
"""

import glob

import datasets
import tokenizers
import torch
from transformers import (
    BertConfig,
    BertForSequenceClassification,
    PreTrainedTokenizerFast,
    Trainer,
    TrainingArguments,
)


def pad(rows):
    tokens = torch.nn.utils.rnn.pad_sequence([torch.tensor(row["input_ids"]) for row in rows], True)
    labels = torch.tensor([row["labels"] for row in rows])
    return {"input_ids": tokens, "attention_mask": tokens != 0, "labels": labels}


def accuracy(output):
    return {"accuracy": float((output.predictions.argmax(-1) == output.label_ids).mean())}


if __name__ == "__main__":
    rows = datasets.Dataset.from_dict({"n": range(3000)}).map(
        lambda row: {"input_ids": [1 + row["n"] % 90] * (2 + row["n"] % 7), "labels": row["n"] % 2}
    )
    parts = rows.train_test_split(0.2, seed=0)
    config = BertConfig(
        vocab_size=99,
        hidden_size=8,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=8,
    )
    arguments = TrainingArguments(
        "out", num_train_epochs=30, dataloader_num_workers=1, eval_strategy="steps", eval_steps=500,
        save_steps=500, load_best_model_at_end=True, bf16=True, report_to=[],
    )  # fmt: skip
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, "a"))
    trainer = Trainer(
        BertForSequenceClassification(config), arguments, pad, parts["train"], parts["test"],
        compute_metrics=accuracy, processing_class=PreTrainedTokenizerFast(tokenizer_object=words),
    )  # fmt: skip
    outcome = trainer.train(resume_from_checkpoint=bool(glob.glob("out/checkpoint-*")))
    trainer.save_model()
    if trainer.is_world_process_zero():
        PreTrainedTokenizerFast.from_pretrained("out")
