"""A report's tables, as plain text for the HTML and Markdown formats."""

from tunerd.report.run_data import RunData
from tunerd_proto.scores import TITLES, measured, ranking_score, scores_text
from tunerd_proto.text import dataset_name, labels_text, steps_text
from tunerd_proto.v1 import Scores

Table = list[tuple[str, ...]]  # The first row is the header.

MAX_SCORE_ROWS = 40


def tables_of(data: RunData) -> dict[str, Table]:
    """By title, without the empty ones."""
    run, history = data.run, data.history
    gates = [
        (each.name, f"{each.limit:.4g}", f"{each.value:.4f}", "passed" if each.passed else "missed")
        for each in run.outcome.gates
    ]
    changes = [(str(number), f"{change.step:,}", change.summary) for number, change in enumerate(data.changes, 1)]
    datasets: Table = [
        ("revision", "from step", "datasets", "images", "buckets", "skipped", "held out", "captions cut")
    ]
    for each in run.revisions:
        paths = ", ".join(map(dataset_name, each.datasets))
        images = f"{'about ' if each.is_estimate else ''}{each.images:,}"
        counts = (each.buckets, each.skipped, each.held_out, each.truncated_captions)
        datasets.append(
            (f"{each.number:,}", f"{each.first_step:,}", paths, images, *(f"{count:,}" for count in counts))
        )
    warnings = sorted(history.warnings.items(), key=lambda item: (-item[1], item[0]))
    tables: dict[str, Table] = {
        "Overview": [("", ""), *_overview(data)],
        "Problems": [("code", "reason"), *((problem.code, problem.reason) for problem in run.problems)],
        "Gates": [("gate", "limit", "measured", "result"), *gates],
        "Scores": _scores(data),
        "Swaps and updates": [("#", "from step", "change"), *changes],
        "Data": datasets,
        "Held-out images": [("",), *((name,) for name in held_out_names(data))],
        "Warnings": [("times", "warning"), *((str(count), text) for text, count in warnings)],
    }
    return {title: table for title, table in tables.items() if table[1:]}


def held_out_names(data: RunData) -> list[str]:
    names, total = list(data.history.held_out_files), data.history.held_out
    return [*names, f"and {total - len(names):,} more"] if 0 < len(names) < total else names


def score_cells(scores: Scores, names: list[str]) -> list[str]:
    values = measured(scores)
    return [f"{values[name]:.{5 if name == 'loss' else 4}f}" if name in values else "-" for name in names]


def _overview(data: RunData) -> Table:
    run, spec, history = data.run, data.run.spec, data.history
    early = f", stopped early; the result is step {run.outcome.step:,}" if run.outcome.stopped_early else ""
    rows: Table = [
        ("model", f"{spec.model.path} ({run.family}, {spec.method}, {spec.precision})"),
        ("steps", f"{run.step:,} of {run.total_steps:,}{early}"),
    ]
    if history.seconds:
        rate = history.steps * spec.batch_size / history.seconds
        rows.append(
            ("training", f"{history.seconds / 60:,.1f} min, {rate:,.2f} samples a second, on {run.device_name}")
        )
    if run.HasField("best"):
        rows.append((f"best by {TITLES[ranking_score(spec)]}", f"step {run.best.step:,}: {scores_text(run.best)}"))
    if run.kept_steps:
        gone = sorted({*(each.step for each in history.scores), *data.pictured_steps} - {0, *run.kept_steps})
        rows.append(("weights kept of steps", steps_text(run.kept_steps)))
        rows += [("validated, but not kept", steps_text(gone))] if gone else []
    if run.HasField("origin"):
        rows.append(("began at", f"{run.origin.run_id}@{run.origin.step}"))
    if run.labels:
        rows.append(("labels", labels_text(run.labels)))
    return rows


def _scores(data: RunData) -> Table:
    """Of many validations: evenly spaced ones, with the best and the last."""
    run, scores = data.run, list(data.history.scores)
    names = [name for name in TITLES if any(name in measured(each) for each in scores)]
    wanted = {each.step for each in (*scores[:: len(scores) // MAX_SCORE_ROWS + 1], *scores[-1:], run.best)}

    def title(step: int) -> str:
        return "base model" if not step else f"{step:,} (best)" if step == run.best.step else f"{step:,}"

    rows = [(title(each.step), *score_cells(each, names)) for each in scores if each.step in wanted]
    return [("step", *(TITLES[name] for name in names)), *rows]
