"""A line chart as SVG."""

import math
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean

WIDTH, HEIGHT = 520, 220
LEFT, RIGHT, TOP, BOTTOM = 64, 500, 22, 194
MAX_POINTS, MAX_DOTS = 300, 40


def chart(values: Mapping[int, float], last_step: int, marks: Sequence[int]) -> str:
    """Returns "" if there are no points. Each step in `marks` gets a vertical line, numbered from 1."""
    if not (points := _thinned([point for point in sorted(values.items()) if math.isfinite(point[1])])):
        return ""
    low, high = min(value for _, value in points), max(value for _, value in points)
    margin = (high - low) / 20 or abs(high) / 10 or 1
    low, high = low - margin, high + margin

    def x(step: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * step / max(last_step, 1), 1)

    def y(value: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * (value - low) / (high - low), 1)

    parts = []
    for value in _ticks(low, high):
        parts.append(f'<path class="grid" d="M{LEFT} {y(value)}H{RIGHT}"/>')
        parts.append(f'<text x="{LEFT - 6}" y="{y(value) + 4}" text-anchor="end">{value:g}</text>')
    for step in (step for step in _ticks(0, max(last_step, 1)) if step.is_integer()):
        parts.append(f'<text x="{x(step)}" y="{BOTTOM + 18}" text-anchor="middle">{step:,.0f}</text>')
    for step in dict.fromkeys(marks):
        numbers = ",".join(str(number) for number, mark in enumerate(marks, 1) if mark == step)
        parts.append(f'<path class="mark" d="M{x(step)} {TOP}V{BOTTOM}"/>')
        parts.append(f'<text class="mark" x="{x(step)}" y="{TOP - 6}" text-anchor="middle">{numbers}</text>')
    parts.append(f'<polyline points="{" ".join(f"{x(step)},{y(value)}" for step, value in points)}"/>')
    if len(points) <= MAX_DOTS:
        parts += (f'<circle cx="{x(step)}" cy="{y(value)}" r="2.5"/>' for step, value in points)
    return f'<svg viewBox="0 0 {WIDTH} {HEIGHT}" role="img">{"".join(parts)}</svg>'


def _thinned(points: Sequence[tuple[int, float]]) -> list[tuple[float, float]]:
    """Averages neighbouring points, to leave at most MAX_POINTS."""
    size = math.ceil(len(points) / MAX_POINTS) or 1
    groups = (points[start : start + size] for start in range(0, len(points), size))
    return [(fmean(step for step, _ in group), fmean(value for _, value in group)) for group in groups]


def _ticks(low: float, high: float) -> Iterator[float]:
    """A few round numbers from `low` to `high`, for an axis."""
    unit = 10.0 ** math.floor(math.log10((high - low) / 5))
    gap = next(unit * factor for factor in (1, 2, 5, 10) if (high - low) / (unit * factor) <= 6)
    return (index * gap for index in range(math.ceil(low / gap), math.floor(high / gap) + 1))
