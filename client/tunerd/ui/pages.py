"""The live page's three views. The script fetches its view again and again, and updates each `live` part."""

from collections.abc import Callable, Iterable, Mapping
from itertools import islice

from tunerd.client.client import Client
from tunerd.errors import RefusedError
from tunerd.report.comparison import compare
from tunerd.report.comparison_page import comparison_sections
from tunerd.report.html import document, heading, html_table, sections_html, text
from tunerd.report.run_data import RunData
from tunerd.ui.parts import button, linked_image, live, run_link
from tunerd.ui.query import Query, address
from tunerd.ui.run_view import run_view
from tunerd_proto.scores import TITLES, measured, ranking_score
from tunerd_proto.text import state_name
from tunerd_proto.v1 import RUN_STATE_QUEUED, Run

POLICY = (
    "default-src 'none'; script-src 'self'; connect-src 'self'; img-src 'self' data:; media-src 'self'; "
    "style-src 'self' 'unsafe-inline'; form-action 'self'; base-uri 'none'"
)
HEAD = '<link rel="icon" href="data:,"><link rel="stylesheet" href="live.css"><script src="live.js" defer></script>'
ACTIVE, MAX_LISTED, MAX_COMPARED = ("queued", "preparing", "running"), 200, 32


def _runs(client: Client, query: Query) -> str:
    labels = dict(each.partition("=")[::2] for each in query.all("label"))
    queue = sorted(client.list(states=ACTIVE), key=_queue_order)
    runs = list(islice(client.list(labels=labels), MAX_LISTED + 1))
    queue_rows = (
        [run_link(run.id), _state(run), _progress(run), text(run.device), str(run.priority)]
        for run in queue[:MAX_LISTED]
    )
    queued = html_table(["run", "state", "step", "device", "priority"], queue_rows, "ranking")
    listed = html_table(
        ["", "run", "state", "best", "step", "model", "labels"], map(_row, runs[:MAX_LISTED]), "ranking"
    )
    more = f"<p>These are the newest {MAX_LISTED}. Choose a label for others.</p>" if runs[MAX_LISTED:] else ""
    chosen = f' <small>with {text(", ".join(query.all("label")))}; <a href="./">show all</a></small>' if labels else ""
    compare_all = (
        f' <a href="{text(address("compare", run=[run.id for run in runs]))}">Compare all</a>' if labels else ""
    )
    body = f"""{heading("tunerd", client.server)}
<h2>Queue</h2>{live("queue", queued if queue else "<p>No run is training or waiting.</p>")}
<h2>Runs{chosen}</h2>
<form action="compare">{live("runs", listed + more if runs else "<p>There are no runs.</p>")}
<p>{button("Compare the ticked runs")}{live("all", compare_all if runs else "", "span")}</p></form>"""
    return _page("tunerd", body)


def _queue_order(run: Run) -> tuple[bool, int, int, int]:
    return run.state == RUN_STATE_QUEUED, -run.priority, run.queue.place, run.queue_time.ToNanoseconds()


def _row(run: Run) -> list[str]:
    tick = f'<input type="checkbox" name="run" value="{text(run.id)}" aria-label="{text(run.id)}">'
    name = ranking_score(run.spec)
    best = f"{measured(run.best)[name]:.4f} {TITLES[name]}, at {run.best.step:,}" if run.HasField("best") else ""
    model = text(f"{run.family} {run.spec.method}")
    return [tick, run_link(run.id), _state(run), best, _progress(run), model, _labels(run.labels)]


def _state(run: Run) -> str:
    state = state_name(run.state).lower()
    return f'<span class="state {state}">{state}</span>'


def _progress(run: Run) -> str:
    return f'<progress max="{run.total_steps or 1}" value="{run.step}"></progress> {run.step:,}/{run.total_steps:,}'


def _labels(labels: Mapping[str, str]) -> str:
    pairs = (f"{key}={labels[key]}" for key in sorted(labels))
    return " ".join(f'<a class="label" href="{text(address("./", label=pair))}">{text(pair)}</a>' for pair in pairs)


def _run(client: Client, query: Query) -> str:
    data = RunData(query.text("run"), client.run(query.text("run")))
    return _page(data.name, run_view(data, query.step()))


def _compare(client: Client, query: Query) -> str:
    run_ids, by = query.all("run"), query.text("by")
    if not 0 < len(run_ids) <= MAX_COMPARED:
        raise RefusedError(f"Go back, and tick from 1 to {MAX_COMPARED} runs to compare.")
    if by not in ("", *TITLES):
        raise RefusedError(f"{by[:80]!r} is not one of: {', '.join(TITLES)}.")
    comparison = compare([RunData(run_id, client.run(run_id)) for run_id in run_ids], by)
    sections = comparison_sections(comparison, linked_image, lambda data: run_link(data.name))
    had = {name for entry in comparison.entries if entry.scores for name in measured(entry.scores)}
    choices = _rank_links(run_ids, (name for name in TITLES if name in had and name != comparison.by))
    parts = (
        live(f"part-{index}", sections_html({title: html})) for index, (title, html) in enumerate(sections.items())
    )
    return _page("Comparison", live("title", heading("Comparison", comparison.caption) + choices) + "".join(parts))


def _rank_links(run_ids: list[str], names: Iterable[str]) -> str:
    links = [f'<a href="{text(address("compare", run=run_ids, by=name))}">{TITLES[name]}</a>' for name in names]
    return f"<p>Rank by {', '.join(links)}</p>" if links else ""


def _page(title: str, body: str) -> str:
    top = '<nav><a href="./">All runs</a></nav><p id="trouble" role="alert" hidden></p>'
    return document(title, top + body, POLICY, HEAD)


PAGES: dict[str, Callable[[Client, Query], str]] = {"": _runs, "run": _run, "compare": _compare}
