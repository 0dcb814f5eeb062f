"""Small SVG plots for the HTML report."""

from __future__ import annotations

from collections.abc import Callable
from html import escape

from .text import harmless

_WIDTH, _HEIGHT, _LEFT, _BOTTOM, _TOP = 400, 170, 70, 24, 12
_BAR, _LABELS = 22, 160


def _label(x: float, y: float, text: str, anchor: str = "start") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}">{escape(harmless(text))}</text>'


def _figure(title: str, height: int, shapes: list[str]) -> str:
    caption = escape(harmless(title))
    image = f'<svg role="img" aria-label="{caption}" viewBox="0 0 {_WIDTH} {height}">'
    return f"<figure><figcaption>{caption}</figcaption>{image}{''.join(shapes)}</svg></figure>"


def bars(title: str, values: list[tuple[str, float]]) -> str:
    most = max((value for _, value in values), default=0)
    shapes = []
    for row, (name, value) in enumerate(values if most else []):
        y, length = row * _BAR, value / most * (_WIDTH - _LABELS - 70)
        shapes += [
            _label(_LABELS - 8, y + 15, name, "end"),
            f'<rect x="{_LABELS}" y="{y + 3}" width="{length:.1f}" height="{_BAR - 6}"/>',
            _label(
                _LABELS + length + 6, y + 15, f"{value:,.0f}" if value >= 10 else f"{value:.1f}"
            ),
        ]
    return _figure(title, len(values) * _BAR, shapes) if shapes else ""


def over_time(title: str, points: list[tuple[float, float]], unit: Callable[[float], str]) -> str:
    if len(points) < 2 or not any(value for _, value in points):
        return ""
    last, most, base = points[-1][0] or 1, max(value for _, value in points), _HEIGHT - _BOTTOM
    across, up = (_WIDTH - _LEFT - 8) / last, (base - _TOP) / most
    path = " ".join(
        f"{_LEFT + time * across:.1f},{base - value * up:.1f}" for time, value in points
    )
    shapes = [
        f'<path d="M{_LEFT} {_TOP}V{base}H{_WIDTH - 8}"/><polyline points="{path}"/>',
        _label(_LEFT - 6, _TOP + 4, unit(most), "end"),
        _label(_LEFT - 6, base, "0", "end"),
        _label(_WIDTH - 8, _HEIGHT - 6, f"{last:,.0f} s", "end"),
    ]
    return _figure(title, _HEIGHT, shapes)
