"""Line charts as SVG."""

import math
from collections.abc import Iterator, Sequence
from statistics import fmean

from tunerd.report.run_data import Points, RunData

WIDTH, HEIGHT = 520, 220
LEFT, RIGHT, TOP, BOTTOM = 70, 496, 22, 194
MAX_POINTS, MAX_DOTS, COLOURS = 300, 40, 8


def line_class(index: int) -> str:
    """The stylesheet's class for the run at `index`. Once the colours are used up, they repeat with dashes."""
    return f"c{index % COLOURS}" + (" dashed" if index // COLOURS % 2 else "")


def charts(runs: Sequence[RunData], marks: Sequence[int] = ()) -> str:
    """A chart for each curve that any of the runs has, with a line for each run."""
    last_step = max(each.run.step for each in runs)
    drawn = {title: chart([each.curves[title] for each in runs], last_step, marks) for title in runs[0].curves}
    figures = [
        f"<figure><figcaption>{title}, by step</figcaption>{svg}</figure>" for title, svg in drawn.items() if svg
    ]
    return f'<div class="charts">{"".join(figures)}</div>' if figures else ""


def chart(curves: Sequence[Points], last_step: int, marks: Sequence[int]) -> str:
    """Returns "" if there are no points. Each step in `marks` gets a vertical line, numbered from 1."""
    lines = [_thinned([each for each in curve if math.isfinite(each[1]) and each[0] <= last_step]) for curve in curves]
    if not (values := [value for points in lines for _, value in points]):
        return ""
    low, high = min(values), max(values)
    if math.isclose(low, high):  # The means of a constant differ by rounding.
        low = high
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
    for index, points in ((index, points) for index, points in enumerate(lines) if points):
        path = " ".join(f"{x(step)},{y(value)}" for step, value in points)
        dots = (f'<circle cx="{x(step)}" cy="{y(value)}" r="2.5"/>' for step, value in points)
        shown = "".join(dots) if max(map(len, lines)) <= MAX_DOTS else ""
        parts.append(f'<g class="{line_class(index)}"><polyline points="{path}"/>{shown}</g>')
    return f'<svg viewBox="0 0 {WIDTH} {HEIGHT}" role="img">{"".join(parts)}</svg>'


def _thinned(points: Points) -> Points:
    """Averages neighbouring points, to leave at most MAX_POINTS."""
    size = math.ceil(len(points) / MAX_POINTS) or 1
    groups = (points[start : start + size] for start in range(0, len(points), size))
    return [(fmean(step for step, _ in group), fmean(value for _, value in group)) for group in groups]


def _ticks(low: float, high: float) -> Iterator[float]:
    """A few round numbers from `low` to `high`, for an axis."""
    unit = 10.0 ** math.floor(math.log10((high - low) / 5))
    gap = next(unit * factor for factor in (1, 2, 5, 10) if (high - low) / (unit * factor) <= 6)
    return (index * gap for index in range(math.ceil(low / gap), math.floor(high / gap) + 1))
