"""The geometry of the HTML report's plots. A plot that would show nothing is left out."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..evidence.full_size import PARTS
from ..evidence.units import counted, size_text
from ..finding import Cell

_WIDTH, _HEIGHT, _LEFT, _BOTTOM, _TOP = 400, 170, 70, 24, 12
_BAR, _LABELS = 22, 160


class Label(NamedTuple):
    x: float
    y: int
    text: str
    anchor: str = "end"


class Bar(NamedTuple):
    x: int
    y: int
    width: float
    height: int


@dataclass
class Plot:
    title: str
    height: int
    width: int = _WIDTH
    labels: list[Label] = field(default_factory=list)
    bars: list[Bar] = field(default_factory=list)
    # As SVG takes them: the commands of a path, and the points of a polyline.
    axes: str = ""
    line: str = ""
    # Stacked from the bottom up: a name, and the points of a polygon.
    areas: list[tuple[str, str]] = field(default_factory=list)


def throughput(rows: list[tuple[str, list[Cell | None]]]) -> Iterator[Plot]:
    rates = [
        (
            f"{method}, " * bool(cell.num_workers) + counted(cell.num_workers, "worker"),
            cell.samples_per_second,
        )
        for method, cells in rows
        for cell in cells
        if cell and cell.samples_per_second
    ]
    if not rates:
        return
    plot, most = Plot("Samples a second", len(rates) * _BAR), max(rate for _, rate in rates)
    for row, (name, rate) in enumerate(rates):
        y, length = row * _BAR, rate / most * (_WIDTH - _LABELS - 70)
        figure = f"{rate:,.0f}" if rate >= 10 else f"{rate:.1f}"
        plot.bars.append(Bar(_LABELS, y + 3, length, _BAR - 6))
        plot.labels.append(Label(_LABELS - 8, y + 15, name))
        plot.labels.append(Label(_LABELS + length + 6, y + 15, figure, "start"))
    yield plot


def usage(points: list[dict[str, Any]]) -> Iterator[Plot]:
    rates = [
        (b["seconds"], max(0, b["scanned"] - a["scanned"]) / max(b["seconds"] - a["seconds"], 1e-3))
        for a, b in itertools.pairwise(points)
    ]
    memory = [(point["seconds"], point["memory"]) for point in points]
    yield from _over_time("Memory of the job", memory, size_text)
    yield from _over_time("Samples scanned a second", rates, lambda rate: f"{rate:,.0f}")


def training(steps: list[dict[str, Any]]) -> Iterator[Plot]:
    for title, key in (("Loss", "loss"), ("Learning rate", "learning_rate")):
        points = [(step["step"], step[key]) for step in steps if step[key] is not None]
        yield from _over_time(title, points, lambda value: f"{value:.3g}", "steps")


def device_memory(forecast: dict[str, Any] | None) -> Iterator[Plot]:
    course = forecast["course"] if forecast else []
    most = max((sum(moment.values()) for moment in course), default=0)
    if forecast is None or len(course) < 2 or not most:
        return
    limit, base = forecast["limit_bytes"] or 0, _HEIGHT - _BOTTOM
    across, up = (_WIDTH - _LEFT - 8) / (len(course) - 1), (base - _TOP) / max(most, limit)
    plot = Plot("Device memory of one rank, over the step or batch that needs the most", _HEIGHT)
    plot.axes = f"M{_LEFT} {_TOP}V{base}H{_WIDTH - 8}"
    plot.labels = [Label(_LEFT - 6, round(base - most * up) + 4, size_text(most))]
    if limit:
        height = round(base - limit * up)
        plot.line = f"{_LEFT},{height} {_WIDTH - 8},{height}"
        plot.labels.append(Label(_WIDTH - 8, height - 3, f"the device: {size_text(limit)}"))

    def points(heights: list[int]) -> list[str]:
        return [f"{_LEFT + n * across:.1f},{base - h * up:.1f}" for n, h in enumerate(heights)]

    below = [0] * len(course)
    for part in PARTS:
        above = [height + moment.get(part, 0) for height, moment in zip(below, course, strict=True)]
        plot.areas.append((part, " ".join(points(above) + points(below)[::-1])))
        below = above
    yield plot


def _over_time(
    title: str, points: list[tuple[float, float]], unit: Callable[[float], str], ticks: str = "s"
) -> Iterator[Plot]:
    values = [value for _, value in points]
    if len(points) < 2 or not any(values):
        return
    last, least, most, base = (
        points[-1][0] or 1,
        min(0, *values),
        max(0, *values),
        _HEIGHT - _BOTTOM,
    )
    across, up = (_WIDTH - _LEFT - 8) / last, (base - _TOP) / (most - least)
    yield Plot(
        title,
        _HEIGHT,
        labels=[
            Label(_LEFT - 6, _TOP + 4, unit(most)),
            Label(_LEFT - 6, base, unit(least) if least else "0"),
            Label(_WIDTH - 8, _HEIGHT - 6, f"{last:,.0f} {ticks}"),
        ],
        axes=f"M{_LEFT} {_TOP}V{base}H{_WIDTH - 8}",
        line=" ".join(
            f"{_LEFT + time * across:.1f},{base - (value - least) * up:.1f}"
            for time, value in points
        ),
    )
