"""The content of a report, shared by the HTML and Markdown formats."""

from collections import Counter
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass, field

from tunerd.client.handles import RunHandle
from tunerd_proto.text import state_name
from tunerd_proto.v1 import OPERATION_STATE_SUCCEEDED, Artifact, Run, RunChange, StepReport

Table = list[tuple[str, ...]]  # The first row is the header.


@dataclass
class History:
    """A run's results by step. A step that was repeated after a crash appears once."""

    run: Run
    steps: dict[int, StepReport] = field(default_factory=dict)
    held_out_losses: dict[int, float] = field(default_factory=dict)
    images: dict[str, dict[int, Artifact]] = field(default_factory=dict)  # By prompt.
    references: dict[str, Sequence[Artifact]] = field(default_factory=dict)  # For each row of `images`.
    warnings: Counter[str] = field(default_factory=Counter)

    @property
    def result(self) -> str:
        missed = any(problem.code == "GATE_MISSED" for problem in self.run.problems)
        return "missed a quality gate" if missed else state_name(self.run.state).lower()

    @property
    def changes(self) -> list[RunChange]:
        applied = (change for change in self.run.changes if change.state == OPERATION_STATE_SUCCEEDED)
        return sorted(applied, key=lambda change: change.step)


def history_of(handle: RunHandle) -> History:
    history = History(run := handle.status())
    for event in handle.watch() if run.last_sequence else ():
        if event.HasField("step_done") and event.step <= run.step:
            history.steps[event.step] = deepcopy(event.step_done)
        if event.validation.HasField("loss"):
            history.held_out_losses[event.validation.step] = event.validation.loss
        seen = Counter[str]()
        for image in event.validation.images:
            seen[image.prompt] += 1
            row = f"{image.prompt} ({seen[image.prompt]})" if seen[image.prompt] > 1 else image.prompt
            history.images.setdefault(row, {}).setdefault(event.validation.step, image.artifact)
            history.references.setdefault(row, image.references)
        if event.HasField("warning"):
            history.warnings[event.warning.reason] += 1
        if event.sequence >= run.last_sequence:
            break
    if run.outcome.HasField("loss"):
        history.held_out_losses |= {0: run.outcome.base_loss} if run.outcome.HasField("base_loss") else {}
        history.held_out_losses[run.outcome.step] = run.outcome.loss
    return history


def tables_of(history: History) -> dict[str, Table]:
    """The report's tables by title, without the empty ones."""
    run = history.run
    gates = [
        (each.name, f"{each.limit:g}", f"{each.value:.4f}", "passed" if each.passed else "missed")
        for each in run.outcome.gates
    ]
    changes = [(str(number), f"{change.step:,}", change.summary) for number, change in enumerate(history.changes, 1)]
    data: Table = [("revision", "from step", "datasets", "images", "buckets", "skipped", "held out", "captions cut")]
    for each in run.revisions:
        paths = ", ".join(dataset.path for dataset in each.datasets)
        counts = (each.images, each.buckets, each.skipped, each.held_out, each.truncated_captions)
        data.append((f"{each.number:,}", f"{each.first_step:,}", paths, *(f"{count:,}" for count in counts)))
    tables: dict[str, Table] = {
        "Overview": [("", ""), *_overview(history)],
        "Problems": [("code", "reason"), *((problem.code, problem.reason) for problem in run.problems)],
        "Gates": [("gate", "limit", "measured", "result"), *gates],
        "Swaps and updates": [("#", "from step", "change"), *changes],
        "Data": data,
        "Warnings": [("times", "warning"), *((str(count), text) for text, count in history.warnings.most_common(20))],
    }
    return {title: table for title, table in tables.items() if table[1:]}


def _overview(history: History) -> Table:
    run, spec, losses = history.run, history.run.spec, history.held_out_losses
    early = f", stopped early; the result is step {run.outcome.step:,}" if run.outcome.stopped_early else ""
    rows: Table = [
        ("model", f"{spec.model.path} ({run.family}, {spec.method}, {spec.precision})"),
        ("steps", f"{run.step:,} of {run.total_steps:,}{early}"),
    ]
    if seconds := sum(report.seconds for report in history.steps.values()):
        rate = len(history.steps) * spec.batch_size / seconds
        rows.append(("training", f"{seconds / 60:,.1f} min, {rate:,.2f} samples a second, on {run.device_name}"))
    if step := run.outcome.step if run.outcome.HasField("loss") else max(losses, default=0):
        base = f"; the base model has {losses[0]:.4f}" if 0 in losses else ""
        rows.append(("held-out loss", f"{losses[step]:.4f} at step {step:,}{base}"))
    if run.HasField("origin"):
        rows.append(("began at", f"{run.origin.run_id}@{run.origin.step}"))
    return rows
