"""Measure the GPU memory that a training step takes, and write it as JSON.

Needs a CUDA GPU that nothing else uses, torchvision and transformers. The models are built from
their configurations with random weights, so nothing is downloaded.
"""

import argparse
import json
import multiprocessing
import platform
import subprocess
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

import torch
import torchvision
import transformers.modeling_utils  # here, or each forked process would spend seconds on it

# The shapes of GPT-2 124M, TinyLlama 1.1B and Llama 2 7B.
LANGUAGE_MODELS: dict[str, dict[str, Any]] = {
    "gpt2": {"model_type": "gpt2"},
    "llama-1b": {
        "model_type": "llama",
        "hidden_size": 2048,
        "intermediate_size": 5632,
        "num_hidden_layers": 22,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
    },
    "llama-7b": {"model_type": "llama"},
}
OPTIMIZERS: dict[str, Callable[[Any], torch.optim.Optimizer]] = {
    "adamw-foreach": lambda weights: torch.optim.AdamW(weights, 1e-5, foreach=True),
    "adamw-fused": lambda weights: torch.optim.AdamW(weights, 1e-5, fused=True),
    "sgd-momentum": lambda weights: torch.optim.SGD(weights, 1e-5, momentum=0.9),
}


@dataclass
class Setup:
    model: str
    batch: int
    # Tokens in a sequence, or pixels along a picture's side.
    length: int
    precision: Literal["fp32", "bf16-autocast", "bf16-weights"]
    optimizer: str = "adamw-foreach"
    attention: Literal["sdpa", "eager"] | None = "sdpa"
    checkpointing: bool = False


SETUPS = [
    Setup("gpt2", 4, 128, "bf16-autocast"),
    Setup("gpt2", 8, 256, "bf16-autocast"),
    Setup("gpt2", 8, 1024, "fp32"),
    Setup("gpt2", 8, 1024, "bf16-autocast"),
    Setup("gpt2", 8, 1024, "bf16-autocast", attention="eager"),
    Setup("gpt2", 8, 1024, "bf16-autocast", checkpointing=True),
    Setup("llama-1b", 1, 512, "bf16-autocast"),
    Setup("llama-1b", 1, 512, "bf16-autocast", "adamw-fused"),
    Setup("llama-1b", 4, 2048, "bf16-weights", "adamw-fused"),
    Setup("llama-1b", 1, 2048, "bf16-weights", "adamw-fused", attention="eager"),
    Setup("llama-7b", 1, 2048, "bf16-weights", "adamw-fused"),
    Setup("llama-7b", 4, 2048, "bf16-weights", "adamw-fused", checkpointing=True),
    Setup("resnet50", 32, 224, "bf16-autocast", attention=None),
    Setup("resnet50", 128, 224, "fp32", "sgd-momentum", attention=None),
    Setup("vit_b_16", 64, 224, "fp32"),
    Setup("vit_b_16", 128, 224, "bf16-autocast", "adamw-fused"),
]


def build(setup: Setup) -> tuple[torch.nn.Module, Callable[[], torch.Tensor]]:
    """A model on the current device, and a function that gives its loss on a fixed batch."""
    dtype = torch.bfloat16 if setup.precision == "bf16-weights" else torch.float32
    if setup.model not in LANGUAGE_MODELS:
        model = torchvision.models.get_model(setup.model).to(dtype)
        pictures = torch.randn(setup.batch, 3, setup.length, setup.length, dtype=dtype)
        labels = torch.randint(1000, (setup.batch,))
        return model, lambda: torch.nn.functional.cross_entropy(model(pictures), labels)
    config = transformers.AutoConfig.for_model(**LANGUAGE_MODELS[setup.model], use_cache=False)
    model = transformers.AutoModelForCausalLM.from_config(
        config, dtype=dtype, attn_implementation=setup.attention
    )
    if setup.checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    tokens = torch.randint(config.vocab_size, (setup.batch, setup.length))
    return model, lambda: model(input_ids=tokens, labels=tokens).loss


def outside_the_allocator() -> int:
    """The context, and the kernels and library handles that have been loaded into it."""
    free, total = torch.cuda.mem_get_info()
    return total - free - torch.cuda.memory_reserved()


def train(setup: Setup) -> torch.optim.Optimizer:
    with torch.device("cuda"):
        model, loss = build(setup)
    optimizer = OPTIMIZERS[setup.optimizer](model.train().parameters())
    # The first step makes the optimizer's state, so the second is the first typical one.
    for _ in range(2):
        torch.cuda.reset_peak_memory_stats()
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16, setup.precision == "bf16-autocast"):
            value = loss()
        value.backward()
        optimizer.step()
        torch.cuda.synchronize()
    return optimizer


def measure(setup: Setup) -> dict[str, Any]:
    bare_context = outside_the_allocator()
    optimizer = train(setup)
    return {
        **asdict(setup),
        "parameters": sum(weight.numel() for weight in optimizer.param_groups[0]["params"]),
        "max_allocated_bytes": torch.cuda.max_memory_allocated(),
        "max_reserved_bytes": torch.cuda.max_memory_reserved(),
        "allocated_after_step_bytes": torch.cuda.memory_allocated(),
        "context_at_start_bytes": bare_context,
        "context_after_step_bytes": outside_the_allocator(),
    }


def describe_machine() -> dict[str, Any]:
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    return {
        "card": torch.cuda.get_device_name(),
        "memory_bytes": torch.cuda.mem_get_info()[1],
        "driver": subprocess.check_output(query, text=True).split()[0],
        "cuda": torch.version.cuda,
        "cudnn": torch.backends.cudnn.version(),
        "python": platform.python_version(),
        **{each.__name__: str(each.__version__) for each in (torch, torchvision, transformers)},
    }


def in_new_process(function: Callable[..., dict[str, Any]], *arguments: Setup) -> dict[str, Any]:
    """So that no measurement inherits another's cached blocks or loaded kernels."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path(__file__).with_suffix(".json"))
    parser.add_argument("--train", type=int, metavar="N", help="only run setup N, for a forecast")
    options = parser.parse_args()
    if options.train is not None:
        train(SETUPS[options.train])
        return
    report = {"machine": in_new_process(describe_machine), "peaks": []}
    for setup in SETUPS:
        try:
            report["peaks"].append(in_new_process(measure, setup))
        except torch.OutOfMemoryError:
            report["peaks"].append({**asdict(setup), "out_of_memory": True})
        print(report["peaks"][-1], flush=True)
        options.output.write_text(json.dumps(report, indent=2) + "\n")


if __name__ == "__main__":
    main()
