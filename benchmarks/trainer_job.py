"""A small job for transformers' Trainer, of as many steps as a rehearsal takes."""

import torch
from torch.utils.data import Dataset
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments


class Texts(Dataset):
    def __init__(self, count: int) -> None:
        self.tokens = torch.randint(256, (count, 32))

    def __len__(self) -> int:
        return len(self.tokens)

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        return {"input_ids": self.tokens[index], "labels": self.tokens[index]}


def main() -> None:
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=256, num_hidden_layers=2, **sizes))
    arguments = TrainingArguments(
        "trainer_runs",
        max_steps=24,
        eval_strategy="steps",
        eval_steps=12,
        save_steps=12,
        dataloader_num_workers=2,
        report_to="none",
    )
    Trainer(model, arguments, train_dataset=Texts(512), eval_dataset=Texts(32)).train()


if __name__ == "__main__":
    main()
