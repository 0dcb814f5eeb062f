"""Libraries' models at their full size, and the forecast against peaks from a real GPU."""

import runpy
from pathlib import Path

import pytest

STEPS = Path(__file__).parents[2] / "benchmarks/forecasts.py"
PEAKS = runpy.run_path(str(STEPS))["PEAKS"]

MODELS = """
import peft, resource, torch, torchvision, transformers

def train(model, loss):
    with torch.autocast("cuda", torch.bfloat16):
        value = loss()
    assert value.isfinite()
    value.backward()
    torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], fused=True).step()

tokens = torch.randint(1000, (2, 512)).cuda()
build = transformers.AutoModelForCausalLM
build.from_config(transformers.MixtralConfig(num_hidden_layers=2), dtype=torch.bfloat16).save_pretrained("experts")
experts = build.from_pretrained("experts", dtype=torch.float32, experts_implementation="eager").cuda()
train(experts, lambda: experts(input_ids=tokens, labels=tokens).loss)
assert all(weight.grad is not None for weight in experts.parameters())

tuned = peft.get_peft_model(build.from_config(transformers.LlamaConfig(num_hidden_layers=4)), peft.LoraConfig()).cuda()
train(tuned, lambda: tuned(input_ids=tokens, labels=tokens).loss)
assert tuned.generate(input_ids=tokens, max_new_tokens=500, do_sample=True).shape[1] > 512

detector = torchvision.models.detection.fasterrcnn_resnet50_fpn(weights_backbone=None).cuda()
images = [torch.rand(3, 600, 800).cuda()]
truth = [{"boxes": torch.tensor([[10.0, 20, 200, 300]]).cuda(), "labels": torch.tensor([1]).cuda()}]
train(detector, lambda: sum(detector(images, truth).values()))
with torch.no_grad():
    assert detector.eval()(images)[0]["boxes"].cpu().numpy().shape[1] == 4
assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss < 2.5e6
"""


def test_experts_lora_generation_and_detection(job):
    job.write("train.py", MODELS)
    result = job.rehearse("--offline")
    result.assert_passes()
    assert "generating more than 8 tokens" in result.not_examined


@pytest.mark.parametrize("setup", [("gpt2", 8, 256), ("resnet50", 16, 224)], ids=str)
def test_the_forecast_is_near_a_real_gpus_peak(job, setup):
    job.write("train.py", STEPS.read_text())
    result = job.run("rehearse", "--offline", "--shape-only", "train.py", "--", *map(str, setup))
    assert result.report["device_memory"]["peak_bytes"] == pytest.approx(PEAKS[setup], rel=0.1)
