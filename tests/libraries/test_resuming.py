"""Trainers and command-line libraries are told to resume in their own ways."""

import re

import pytest

from .jobs import HEALTHY

LOOP = """
def train(path):
    model, first = torch.nn.Linear(2, 1), 0
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    if path:
        weights, first = torch.load(path)
        model.load_state_dict(weights)
    for step in range(first, 10_000):
        model(torch.ones(2)).backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 1000 == 999:
            torch.save((model.state_dict(), step + 1), "step=last.pt")
"""
PARSERS = {
    "--resume-from=step=last.pt": """
import click
click.command()(click.option("--resume-from")(lambda resume_from: train(resume_from)))()
""",
    "--resume=step=last.pt": """
import typer
def main(resume: str = ""):
    train(resume)
typer.run(main)
""",
    "run.resume=": """
import hydra
hydra.core.config_store.ConfigStore.instance().store("job", {"run": {"resume": None}})
hydra.main(None, "job", "1.3")(lambda settings: train(settings.run.resume))()
""",
}


@pytest.mark.parametrize("words", PARSERS)
def test_an_option(job, words):
    result = job.script(LOOP + PARSERS[words]).rehearse()
    result.assert_passes()
    resumed = result.report["run"]["resumed"]
    assert words in resumed and "as in the unbroken run: weights" in resumed, result


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("lightning_ddp", "trainer.fit(ckpt_path="),
        ("transformers_trainer", "trainer.train(resume_from_checkpoint="),
    ],
)
def test_a_trainer(job, name, call):
    text = (HEALTHY / f"{name}.py").read_text()
    text, count = re.subn(r", ckpt_path=.*|resume_from_checkpoint=.*\)(?=\))", "", text)
    assert count == 1
    job.write("train.py", text)
    resumed = job.rehearse("--workers", "0").report["run"]["resumed"]
    assert call in resumed and "weights, optimizer state, learning rate" in resumed
    assert "which the script does not pass itself" in resumed
