"""One run on the live page: its report, with buttons, and with a slider in place of the grid of images."""

from tunerd.report.html import heading, sections_html, text
from tunerd.report.page import report_sections
from tunerd.report.pictures import NEAREST, nearest, picture, shot_title, step_title
from tunerd.report.run_data import RunData, Shot
from tunerd.ui.parts import button, linked_image, live
from tunerd_proto.scores import scores_text
from tunerd_proto.text import describe
from tunerd_proto.v1 import RUN_STATE_FAILED, RUN_STATE_PAUSED, Run


def run_view(data: RunData, wanted_step: int | None) -> str:
    """Shows the images of `wanted_step` or, without one, of the newest pictured step."""
    run, steps = data.run, data.pictured_steps
    step = wanted_step if wanted_step in steps else max(steps, default=None)
    sections = report_sections(data, None)
    top = {title: sections.pop(title) for title in ("Overview", "Problems", "Gates")}
    curves = {"Curves": sections.pop("Curves")}
    run_field = f'<input type="hidden" name="run" value="{text(run.id)}">'
    return f"""{live("title", heading(data.name, data.result) + _activity(run))}
<form method="post">{run_field}{live("controls", _controls(run))}</form>
<form method="post" class="prompt">{run_field}
<input name="prompt" aria-label="Prompt" placeholder="A prompt; leave it empty for the spec's">
{button("Validate", "validate")}{live("earlier", _earlier_step_button(run, step), "span")}</form>
<p id="answer" role="status"></p>
{live("top", sections_html(top))}
<div id="slider" hidden><h2>Validation images</h2><input type="range" min="0" aria-label="Step"></div>
{live("pictures", _pictures(data, step, steps, run_field) if step is not None else "")}
{live("curves", sections_html(curves))}{live("rest", sections_html(sections))}"""


def _activity(run: Run) -> str:
    if run.HasField("waiting_for"):
        return f"<p>Waiting: {text(describe(run.waiting_for))}</p>"
    progress = run.progress
    doing = f", {progress.phase} {progress.done:,}/{progress.total:,}" if progress.phase else ""
    return f"<p>Step {run.step:,} of {run.total_steps:,}{text(doing)}</p>"


def _controls(run: Run) -> str:
    is_stopped = run.state in (RUN_STATE_PAUSED, RUN_STATE_FAILED)
    return "".join(
        [
            button("Pause", "pause", enabled=not is_stopped and not run.HasField("end_time")),
            button("Resume", "resume", enabled=is_stopped),
            button("Download", "export", enabled=bool(run.kept_steps)),
        ]
    )


def _earlier_step_button(run: Run, step: int | None) -> str:
    """Tries the prompt on the step that the slider shows."""
    if step == run.step or step not in run.kept_steps:
        return ""
    return f'<button formaction="validate" name="step" value="{step}">Try on step {step:,}</button>'


def _pictures(data: RunData, step: int, steps: list[int], run_field: str) -> str:
    scores = next((scores_text(each) for each in data.history.scores if each.step == step), "")
    is_kept = step in data.run.kept_steps
    fetch = button("Download this step", "export") if is_kept else "Its weights are not kept." if step else ""
    cards = (_card(data, shot, step) for shot, by_step in data.pictures.items() if step in by_step)
    return f"""<form method="post" id="shown" data-steps="{" ".join(map(str, steps))}">{run_field}
<input type="hidden" name="step" value="{step}"><p><b>{step_title(data, step)}</b> {scores} {fetch}</p></form>
<div class="cards">{"".join(cards)}</div>"""


def _card(data: RunData, shot: Shot, step: int) -> str:
    """The image, with the base model's before it and the nearest training image after it, where there are those."""
    by_step = data.pictures[shot]
    image = by_step[step]
    views = [("reference", linked_image(data, each, "reference")) for each in image.references]
    views += [("base model", picture(data, by_step.get(0) if step else None, linked_image))]
    views += [
        (step_title(data, step), picture(data, image, linked_image)),
        (NEAREST, nearest(data, image, linked_image)),
    ]
    shown = "".join(f"<div><small>{title}</small>{html}</div>" for title, html in views if html)
    return f'<figure><figcaption>{shot_title(shot)}</figcaption><div class="views">{shown}</div></figure>'
