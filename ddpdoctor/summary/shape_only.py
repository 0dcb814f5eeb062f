"""Say whether the model's values were real, and what made-up ones hide."""

from __future__ import annotations

from collections.abc import Iterator

from ..evidence.full_size import ShapeOnly
from ..evidence.job import NotExamined
from ..evidence.view import Evidence


def lines(evidence: Evidence) -> Iterator[tuple[str, str]]:
    for record in evidence.of(ShapeOnly)[:1]:
        reason = f"as {record.why} here" if record.why else "as asked"
        yield "values", f"shape-only, {reason}: heavy kernels were skipped, and the data is real"
    if evidence.reached_training and not evidence.of(ShapeOnly):
        yield "values", "real"


def gaps(evidence: Evidence) -> Iterator[NotExamined]:
    if not evidence.of(ShapeOnly):
        return
    hidden = ["branches, shapes and datasets that come from the model's results"]
    if evidence.command == "rehearse":
        hidden.insert(0, "whether the loss stays finite, and resuming restores the weights")
        hidden[1:1] = ["whether the ranks' weights stay equal"] * (evidence.ranks_run > 1)
    yield NotExamined("; ".join(hidden), "the values were made up; --no-shape-only computes them")
