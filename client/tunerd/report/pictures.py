"""Grids of validation images."""

from collections.abc import Callable, Sequence

from tunerd.report.html import html_table, text
from tunerd.report.run_data import RunData, Shot
from tunerd_proto.v1 import Artifact, ValidationImage

MAX_COLUMNS, MAX_IMAGE_BYTES = 6, 64 * 2**20
NEAREST = "nearest training image"

# Gives the HTML of a run's image, with this alternative text: embedded in a file, or linked on the live page.
ShowImage = Callable[[RunData, Artifact, str], str]


def is_clip(artifact: Artifact) -> bool:
    return artifact.name.endswith(".mp4")


def media_type(artifact: Artifact) -> str:
    return "video/mp4" if is_clip(artifact) else "image/png"


def clip_player(source: str, alt: str) -> str:
    """Browsers start a video by themselves only if it is muted."""
    return f'<video aria-label="{text(alt)}" src="{text(source)}" autoplay loop muted playsinline controls></video>'


def run_grid(data: RunData, show: ShowImage) -> str:
    """A row for each shot. The columns are evenly spaced steps, the best and the result."""
    if not (steps := data.pictured_steps):
        return ""
    run = data.run
    result = run.outcome.step if run.outcome.step in steps else steps[-1]
    columns = sorted({*spaced_steps([data], 1 + run.HasField("best")), result, *({run.best.step} & set(steps))})
    images = [image for by_step in data.pictures.values() for image in by_step.values()]
    has_references, is_scored = any(each.references for each in images), any(each.nearest.name for each in images)
    header = ["prompt", *["references"] * has_references, *(step_title(data, step) for step in columns)]
    rows = []
    for shot, by_step in ((shot, each) for shot, each in data.pictures.items() if set(each) & set(columns)):
        references = next(iter(by_step.values())).references
        cells = ["".join(show(data, each, "reference") for each in references)] if has_references else []
        cells += [picture(data, by_step.get(step), show) for step in columns]
        rows.append([shot_title(shot), *cells, *([nearest(data, by_step.get(result), show)] if is_scored else [])])
    header += [f"{NEAREST} to step {result:,}"] if is_scored else []
    more = (
        "" if columns == steps else "<p>There are more images: <code>tunerd download --images</code> fetches them.</p>"
    )
    return html_table(header, rows, "images") + more


def spaced_steps(runs: Sequence[RunData], other_columns: int) -> list[int]:
    """Evenly spaced pictured steps, with the first and the last. Large images get fewer, to keep the page small."""
    steps = sorted({step for data in runs for step in data.pictured_steps})
    sizes = (next(iter(by_step.values())).artifact.size_bytes for data in runs for by_step in data.pictures.values())
    count = max(2, min(MAX_COLUMNS, MAX_IMAGE_BYTES // max(1, sum(sizes)) - other_columns))
    return sorted({steps[index * (len(steps) - 1) // (count - 1)] for index in range(count)}) if steps else []


def step_title(data: RunData, step: int) -> str:
    return "base model" if not step else f"step {step:,}" + (" (best)" if step == data.run.best.step else "")


def shot_title(shot: Shot) -> str:
    details = ", ".join(filter(None, ["for drift" if shot.is_for_drift else "", f"seed {shot.seed}", shot.size]))
    return f"{text(shot.prompt)} <small>{text(details)}</small>"


def picture(data: RunData, image: ValidationImage | None, show: ShowImage) -> str:
    return show(data, image.artifact, image.prompt) if image else ""


def nearest(data: RunData, image: ValidationImage | None, show: ShowImage) -> str:
    if not image or not (found := image.nearest).name:
        return ""
    shown = show(data, found.artifact, found.name) if found.artifact.name else ""
    caption = f"{found.name.rpartition('/')[2]}, {found.similarity:.3f}"
    return f'{shown}<small title="{text(found.name)}">{text(caption)}</small>'
