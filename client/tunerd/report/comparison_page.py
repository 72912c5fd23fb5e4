"""The sections of a comparison, as HTML."""

from collections.abc import Callable

from tunerd.report.charts import charts, line_class
from tunerd.report.comparison import Comparison, Entry
from tunerd.report.html import html_table, paragraphs, table, text
from tunerd.report.pictures import NEAREST, ShowImage, nearest, picture, shot_title, spaced_steps
from tunerd.report.run_data import RunData, Shot
from tunerd.report.tables import held_out_names

MAX_SHOTS = 16


def comparison_sections(
    comparison: Comparison, show: ShowImage, name: Callable[[RunData], str] = lambda data: text(data.name)
) -> dict[str, str]:
    """By title, in order. Some are empty. `name` gives the HTML of a run's name."""
    ranked = [entry.data for entry in comparison.entries]
    runs = sorted(ranked, key=lambda data: data.name)  # So that a run keeps its colour when its rank changes.
    names = [f'<span class="swatch {line_class(runs.index(data))}"></span>{name(data)}' for data in ranked]
    header, *rows = ([text(cell) for cell in row] for row in comparison.ranking())
    ranking = html_table(header, ([row[0], own, *row[2:]] for row, own in zip(rows, names, strict=True)), "ranking")
    legend = f'<p class="legend">{"".join(f"<span>{each}</span>" for each in names)}</p>'
    return {
        "Ranking": ranking + paragraphs(comparison.notes()),
        "Settings that differ": table(settings) if (settings := comparison.settings_table()) else "",
        "Curves": legend + drawn if (drawn := charts(runs)) else "",
        "Images, from the same noise": _grids(dict(zip(names, comparison.entries, strict=True)), show),
        "Held-out images": _held_out(runs),
    }


def _grids(entries: dict[str, Entry], show: ShowImage) -> str:
    """For each shot, a row for each run and a column for each step."""
    runs = [entry.data for entry in entries.values()]
    shots = sorted(dict.fromkeys(shot for data in runs for shot in data.pictures), key=lambda shot: shot.is_for_drift)
    steps = spaced_steps(runs, 2)
    grids = (f"<h3>{shot_title(shot)}</h3>{_grid(shot, steps, entries, show)}" for shot in shots[:MAX_SHOTS])
    more = [f"{len(shots) - MAX_SHOTS:,} more prompts and seeds are in the runs' reports."] if shots[MAX_SHOTS:] else []
    return "".join(grids) + paragraphs(more)


def _grid(shot: Shot, steps: list[int], entries: dict[str, Entry], show: ShowImage) -> str:
    pictures = {name: entry.data.pictures[shot] for name, entry in entries.items() if shot in entry.data.pictures}
    is_scored = any(image.nearest.name for by_step in pictures.values() for image in by_step.values())
    rows = []
    for name, by_step in pictures.items():
        data, scores = entries[name].data, entries[name].scores
        step = scores.step if scores else max(by_step)
        cells = [picture(data, by_step.get(each), show) for each in steps]
        cells.append(f"{picture(data, by_step[step], show)}<small>step {step:,}</small>" if step in by_step else "")
        rows.append([name, *cells, *([nearest(data, by_step.get(step), show)] if is_scored else [])])
    header = ["", *(f"step {step:,}" if step else "base model" for step in steps), "the step compared"]
    return html_table([*header, *[f"its {NEAREST}"] * is_scored], rows, "images")


def _held_out(runs: list[RunData]) -> str:
    holders: dict[str, list[str]] = {}
    for data in (data for data in runs if data.history.held_out_files):
        holders.setdefault(", ".join(held_out_names(data)), []).append(data.name)
    return (
        table([("runs", "files"), *((", ".join(names), files) for files, names in holders.items())]) if holders else ""
    )
