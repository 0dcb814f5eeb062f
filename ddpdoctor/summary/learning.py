"""The losses and learning rates of a rehearsal's steps."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from ..evidence.rehearsal import Stepped
from ..evidence.training import Backward
from ..evidence.view import Evidence

_SHOWN = 6


def steps(evidence: Evidence) -> list[dict[str, Any]]:
    """Of the first rank. The loss is the sum of a step's backward passes; None if unknown."""
    stepped = evidence.of(Stepped)
    first = min(stepped, key=lambda step: (step.script_stage, step.rank), default=None)
    if first is None or evidence.command != "rehearse":
        return []
    passes: dict[int, list[Backward]] = defaultdict(list)
    for each in evidence.of(Backward):
        if each.pid == first.pid:
            passes[each.steps + 1].append(each)
    found = []
    for step in (step for step in stepped if step.pid == first.pid):
        # A scaler skips steps, and the passes of those go with the next.
        latest = [
            each for each in passes[step.count] if each.scaler == passes[step.count][-1].scaler
        ]
        losses = [each.loss for each in latest if each.loss is not None]
        found.append(
            {
                "step": step.count,
                "loss": sum(losses) if losses and len(losses) == len(latest) else None,
                "learning_rate": next(iter(step.rates), None),
            }
        )
    return found


def _course(values: list[float | None]) -> str:
    """A few of them, evenly spread, with the first and the last."""
    if len(set(values)) == 1:
        return f"{values[0]:.3g}" + " throughout" * (len(values) > 1)
    count = min(_SHOWN, len(values))
    picked = [values[round(n * (len(values) - 1) / (count - 1))] for n in range(count)]
    return " ".join("-" if value is None else f"{value:.3g}" for value in picked)


def lines(evidence: Evidence) -> Iterator[tuple[str, str]]:
    found = steps(evidence)
    courses = {key: [step[key] for step in found] for key in ("loss", "learning_rate")}
    known = {key: values for key, values in courses.items() if set(values) - {None}}
    if known:
        texts = (f"{key.replace('_', ' ')} {_course(values)}" for key, values in known.items())
        yield "steps", "; ".join(texts)
