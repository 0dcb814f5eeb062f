"""Shape-only runs, and the forecast of device memory."""

import pytest

MIB, GIB = 1 << 20, 1 << 30

# Each part asserts what a real GPU would give it.
CARRIED = """
import copy, io, resource
import safetensors.torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

class Wide(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Parameter(torch.randn(100_000, 8192) * 0.02)
        self.layers = nn.Sequential(*(nn.Linear(8192, 8192) for _ in range(16)))
        self.head = nn.Linear(8192, 10)

    def forward(self, tokens):
        return self.head(checkpoint(self.layers, F.embedding(tokens, self.words), use_reentrant=False))

def refuses(call, words):
    try:
        call()
    except (RuntimeError, IndexError) as error:
        assert words in str(error), error
    else:
        raise SystemExit(f"no error about {words}")

def values_decide_shapes():
    hidden = model.layers(F.embedding(tokens, model.words))
    chosen = hidden.topk(2).indices
    assert chosen.max() < 8192 and len(chosen.unique()) == 128
    assert hidden[tokens < 10].shape == (10, 8192)
    mask = hidden > 0
    assert len(mask.nonzero()) == mask.sum() == len(hidden[mask]) == len(hidden.masked_select(mask))
    many = hidden.repeat(3, 1)
    rows, columns = (many > 0).nonzero().T
    assert many[rows, columns].argsort().shape == (columns + 1).shape == (3 * 64 * 8192,)
    assert hidden.isfinite().all() and not hidden.isnan().any()
    assert len(np.unique(np.log(hidden.cpu().numpy()).round(3), axis=0)) == 64
    torch.linalg.cholesky(hidden[:4, :4])
    refuses(lambda: model(tokens + 100_000), "out of range")
    refuses(lambda: model.head(hidden[:, 1:]), "cannot be multiplied")
    refuses(lambda: model.head(hidden.double()), "dtype")

data = torch.arange(5_000_000.0)
model = Wide().cuda()
average = copy.deepcopy(model)
with torch.device("meta"):
    late = nn.Linear(50_000, 50_000)
nn.init.trunc_normal_(late.to_empty(device="cuda").weight, std=0.02, a=-0.04, b=0.04)
optimizer, scaler = torch.optim.AdamW(model.parameters()), torch.amp.GradScaler()
tokens = torch.arange(64).cuda()
for step in range(3):
    with torch.autocast("cuda"):
        scores = model(tokens)
        loss = F.cross_entropy(scores, tokens % 10)
    assert (scores.dtype, scores.shape, scores.is_cuda) == (torch.float16, (64, 10), True)
    scaler.scale(loss).backward()
    scaler.unscale_(optimizer)
    nn.utils.clip_grad_norm_(model.parameters(), 1, error_if_nonfinite=True)
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad(set_to_none=False)
    with torch.no_grad():
        torch._foreach_lerp_(list(average.parameters()), list(model.parameters()), 0.1)
assert scaler.get_scale() == 65536 and 0 < loss.item() < 100
with torch.inference_mode():
    values_decide_shapes()

buffer = io.BytesIO()
torch.save({"optimizer": optimizer.state_dict(), "data": data}, buffer)
with open("all.pt", "wb") as file:
    file.write(buffer.getvalue())
loaded = torch.load("all.pt", mmap=True)
optimizer.load_state_dict(loaded["optimizer"])
assert optimizer.state[model.words]["step"] == 3 and loaded["data"].cuda().mul(2)[-1] == 9_999_998
safetensors.torch.save_file({**model.state_dict(), "few": data[:3].clone()}, "weights.safetensors")
weights = safetensors.torch.load_file("weights.safetensors")
assert weights.pop("few").tolist() == [0, 1, 2]
average.load_state_dict(weights)
assert os.stat("weights.safetensors").st_blocks * 512 + os.path.getsize("all.pt") < 50e6
assert sum(batch.sum() for batch in DataLoader(Numbers(4), 2, num_workers=1)) == 12
assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss < 1.5e6
"""

# Weights of 16 MiB, and results of 4 MiB in float32.
MEASURED = """
model = torch.nn.Linear(1024, 4096, bias=False).cuda()
optimizer = torch.optim.Adam(model.parameters())
on_host = torch.ones(20_000_000)
for step in range(3):
    optimizer.zero_grad()
    model(torch.ones(256, 1024, device="cuda")).sum().backward()
    optimizer.step()
"""


def test_a_model_far_beyond_this_machine_is_carried_without_a_flag(job):
    result = job.script(CARRIED).rehearse("--workers", "1")
    result.assert_passes()
    run = result.report["run"]
    assert run["values"].startswith("shape-only, as its")
    assert "all.pt: 14.1 GiB, 1 kept" in run["saved"]
    assert "weights.safetensors: 7.1 GiB" in run["saved"]
    assert "the values were made up" in result.not_examined


@pytest.mark.parametrize(("options", "values"), [((), "real"), (("--shape-only",), "shape-only")])
def test_the_forecast_is_the_same_with_and_without_values(job, options, values):
    result = job.script(MEASURED).rehearse(*options)
    result.assert_passes()
    forecast = result.report["device_memory"]
    assert result.report["run"]["values"].startswith(values)
    # Adam's two moments, and the temporary of its form for GPUs.
    parts = {"parameters": 16, "gradients": 16, "optimizer": 48, "activations": 0, "other": 0}
    assert {name: size // MIB for name, size in forecast["parts"].items()} == parts
    assert forecast["batch_shapes"] == [[256, 1024]]
    assert (
        "optimizer.step()"
        in job.folder.joinpath("train.py")
        .read_text()
        .splitlines()[forecast["location"]["line"] - 1]
    )
