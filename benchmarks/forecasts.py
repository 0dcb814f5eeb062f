"""Training steps whose peak memory was measured on a real GPU, for the forecast to be held against.

The peaks are `torch.cuda.max_memory_allocated()` over the second step on a Tesla T4 with torch
2.11, as published by the torch-preflight project. A T4 has no fused attention for bfloat16.
"""

import sys

PEAKS = {
    ("gpt2", 4, 128): 2_705_153_536,
    ("gpt2", 8, 256): 5_736_883_712,
    ("resnet50", 16, 224): 1_119_203_840,
    ("resnet50", 32, 224): 1_839_903_232,
}


def main(name: str, batch: int, length: int) -> None:
    import torch

    torch.backends.cuda.enable_flash_sdp(False)
    torch.backends.cuda.enable_mem_efficient_sdp(False)
    if name == "gpt2":
        import transformers

        model = transformers.GPT2LMHeadModel(transformers.GPT2Config())
        given = wanted = torch.randint(50000, (batch, length), device="cuda")
    else:
        import torchvision

        model = torchvision.models.get_model(name)
        given = torch.randn(batch, 3, length, length, device="cuda")
        wanted = torch.randint(1000, (batch,), device="cuda")
    optimizer = torch.optim.AdamW(model.cuda().parameters())

    def step() -> None:
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16):
            if name == "gpt2":
                output = model(input_ids=given, labels=wanted)
                loss = output.loss
            else:
                loss = torch.nn.functional.cross_entropy(model(given), wanted)
        loss.backward()
        optimizer.step()

    step()
    step()


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
