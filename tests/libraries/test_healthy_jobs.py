"""No false alarm: jobs in the libraries' usual styles pass every command."""

import textwrap

import pytest

from ..support import FORK_AND_SERVER, FORK_ONLY
from .jobs import HEALTHY, run_from_its_launch_line

JOBS = sorted(HEALTHY.glob("*.py"))
# `check` and `rehearse` run the same matrix, so they divide its cells between them.
CELLS = {
    "check": (*FORK_AND_SERVER, "--workers", "0,2"),
    "scan-dataset": (),
    "rehearse": (*FORK_ONLY, "--workers", "1"),
}


@pytest.mark.parametrize("command", CELLS)
@pytest.mark.parametrize("path", JOBS, ids=lambda path: path.stem)
def test_healthy(job, path, command):
    result = run_from_its_launch_line(job, path.read_text(), command, CELLS[command])
    result.assert_passes()
    names = [loader["name"] for loader in result.report["loaders"]]
    assert names and len(set(names)) == len(names), result
    assert "accelerator" not in result.not_examined, result
    if command == "rehearse":
        result.assert_ran_to_its_end()
        assert "trained" in result.report["run"], result


COUNTED_PREDICTIONS = {
    "ignite": """
        from ignite.engine import Engine
        seen = []
        Engine(lambda engine, batch: model(batch).sum().backward()).run(DataLoader(data, 4))
        Engine(lambda engine, batch: seen.extend(batch)).run(DataLoader(data, 4))
        assert len(seen) == len(data)
    """,
    "transformers": """
        from transformers import Trainer, TrainingArguments
        class Net(torch.nn.Linear):
            def forward(self, x, labels):
                return super().forward(x).sum(), super().forward(x)
        def measure(result):
            if len(result.predictions) != len(data):
                raise ValueError(f"Got {len(result.predictions)} answers to {len(data)} questions.")
            return {}
        rows = StackDataset(x=data, labels=data)
        settings = TrainingArguments("out", use_cpu=True, max_steps=50)
        trainer = Trainer(Net(2, 1), settings, None, rows, rows, compute_metrics=measure)
        trainer.train()
        trainer.evaluate()
    """,
}


@pytest.mark.parametrize("library", COUNTED_PREDICTIONS)
def test_an_evaluation_that_counts_its_predictions(job, library):
    body = textwrap.dedent(COUNTED_PREDICTIONS[library])
    job.script(f"data, model = Numbers(400), torch.nn.Linear(2, 1)\n{body}")
    result = job.rehearse("--workers", "0")
    result.assert_passes()
    result.assert_ran_to_its_end()
