"""The report as HTML."""

import base64
from collections.abc import Callable, Iterator
from contextlib import suppress
from html import escape

from tunerd.errors import FailedError, NotFoundError
from tunerd.report.charts import chart
from tunerd.report.history import History, Table, tables_of
from tunerd_proto.text import inert, to_yaml
from tunerd_proto.v1 import Artifact

MAX_COLUMNS, MAX_IMAGE_BYTES = 6, 64 * 2**20
POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
STYLE = """
:root { color-scheme: light dark; --faint: #8884; --soft: #808790; --line: #2f7de1; --mark: #d9730d }
body { font: 15px/1.45 system-ui, sans-serif; max-width: 1100px; margin: 2em auto; padding: 0 1em }
h1 span { font-weight: normal; color: var(--soft) }
h2 { font-size: 1.1em; margin: 1.8em 0 .5em }
table { border-collapse: collapse }
th, td { text-align: left; vertical-align: top; padding: .3em 1.2em .3em 0; overflow-wrap: anywhere }
th { color: var(--soft); font-weight: normal; white-space: nowrap }
tr + tr { border-top: 1px solid var(--faint) }
.charts { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(100%, 420px), 1fr)); gap: 1em }
figure { margin: 0 } figcaption, p { color: var(--soft) }
svg text { font-size: 11px; fill: var(--soft) } svg text.mark { fill: var(--mark) }
path.grid { stroke: var(--faint) } path.mark { stroke: var(--mark); stroke-dasharray: 4 3 }
polyline { fill: none; stroke: var(--line); stroke-width: 1.5 } circle { fill: var(--line) }
.images { table-layout: fixed; width: 100% } .images td { padding-right: .5em } img { width: 100%; max-width: 320px }
pre { white-space: pre-wrap; overflow-wrap: anywhere; background: #8881; padding: 1em }
"""

Read = Callable[[Artifact], bytes]


def page_of(history: History, read: Read) -> str:
    run, tables = history.run, {title: _table(table) for title, table in tables_of(history).items()}
    sections = {
        **{title: tables.pop(title, "") for title in ("Overview", "Problems", "Gates")},
        "Curves": "".join(_curves(history)),
        "Swaps and updates": tables.pop("Swaps and updates", ""),
        "Validation images": _images(history, read),
        **tables,
        "Spec in force": f"<pre>{_text(to_yaml(run.spec))}</pre>",
        "Versions": _text(", ".join(f"{name} {version}" for name, version in sorted(run.versions.items()))),
    }
    body = "\n".join(f"<h2>{title}</h2>\n{content}" for title, content in sections.items() if content)
    return f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="{POLICY}">
<title>{_text(run.id)}: {history.result}</title><style>{STYLE}</style></head>
<body><h1>{_text(run.id)} <span>{history.result}</span></h1>
{body}
</body></html>
"""


def _curves(history: History) -> Iterator[str]:
    steps = history.steps.items()
    series = {
        "Training loss": {step: report.loss for step, report in steps},
        "Held-out loss": history.held_out_losses,
        "Learning rate": {step: report.learning_rate for step, report in steps},
        "Gradient norm": {step: report.gradient_norm for step, report in steps},
    }
    marks = [change.step for change in history.changes]
    charts = {title: svg for title, values in series.items() if (svg := chart(values, history.run.step, marks))}
    if charts:
        yield '<div class="charts">'
        yield from (f"<figure><figcaption>{title}, by step</figcaption>{svg}</figure>" for title, svg in charts.items())
        yield "</div>"


def _images(history: History, read: Read) -> str:
    """A row for each prompt. The columns are the first step, the result, and some that are evenly spaced."""
    if not (steps := sorted({step for by_step in history.images.values() for step in by_step})):
        return ""
    spaced = {steps[index * (len(steps) - 1) // (MAX_COLUMNS - 2)] for index in range(MAX_COLUMNS - 1)}
    columns = steps if len(steps) <= MAX_COLUMNS else sorted(spaced | ({history.run.outcome.step} & set(steps)))
    header = "".join(f"<th>{f'step {step:,}' if step else 'base model'}</th>" for step in columns)
    if has_references := any(history.references.values()):
        header = f"<th>references</th>{header}"
    rows, bytes_left = [], MAX_IMAGE_BYTES
    for prompt, by_step in history.images.items():
        images, references = [by_step.get(step) for step in columns], history.references[prompt]
        size = sum(image.size_bytes for image in (*images, *references) if image)
        if any(images) and (bytes_left := bytes_left - size) >= 0:
            cells = "".join(f"<td>{_image(image, prompt, read) if image else ''}</td>" for image in images)
            if has_references:
                cells = f"<td>{''.join(_image(each, 'reference', read) for each in references)}</td>{cells}"
            rows.append(f"<tr><td>{_text(prompt)}</td>{cells}</tr>")
    is_all = len(rows) == len(history.images) and columns == steps
    more = "" if is_all else "<p>There are more images: <code>tunerd download --images</code> fetches them all.</p>"
    return f'<table class="images"><tr><th>prompt</th>{header}</tr>{"".join(rows)}</table>{more}'


def _image(artifact: Artifact, prompt: str, read: Read) -> str:
    with suppress(NotFoundError, FailedError):
        return f'<img alt="{_text(prompt)}" src="data:image/png;base64,{base64.b64encode(read(artifact)).decode()}">'
    return "removed or damaged"


def _table(table: Table) -> str:
    def row(cells: tuple[str, ...], tag: str) -> str:
        return f"<tr>{''.join(f'<{tag}>{_text(cell)}</{tag}>' for cell in cells)}</tr>"

    header, *rows = table
    return f"<table>{row(header, 'th') if any(header) else ''}{''.join(row(cells, 'td') for cells in rows)}</table>"


def _text(text: str) -> str:
    return escape(inert(text))
