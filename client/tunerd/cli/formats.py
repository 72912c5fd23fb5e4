"""Formats the API's messages for the terminal."""

import json
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import click
from google.protobuf.json_format import MessageToDict
from google.protobuf.message import Message

from tunerd_proto.scores import TITLES, measured, ranking_score, scores_text
from tunerd_proto.text import dataset_name, describe, inert, labels_text, one_line, state_name, steps_text, to_yaml
from tunerd_proto.units import format_duration, format_memory
from tunerd_proto.v1 import Capabilities, Checkpoint, CheckSpecResponse, QueuePlace, Run, RunAction, run_pb2
from tunerd_proto.version import VERSION

CHANGE_STATES = {
    run_pb2.OPERATION_STATE_ACCEPTED: "accepted",
    run_pb2.OPERATION_STATE_SCHEDULED: "scheduled",
    run_pb2.OPERATION_STATE_SUCCEEDED: "applied",
    run_pb2.OPERATION_STATE_FAILED: "failed",
}
ACTION_TITLES = {
    "create": "created",
    "pause": "paused",
    "resume": "resumed",
    "cancel": "cancelled",
    "swap": "swapped",
    "update": "updated",
    "prioritize": "prioritized",
    "pin": "pin set",
    "unpin": "pin removed",
}


def show(message: Message, as_json: bool, text: str) -> None:
    click.echo(to_json(message) if as_json else inert(text))


def to_json(message: Message, indent: int | None = 2) -> str:
    return json.dumps(to_dict(message, always_print_fields_with_no_presence=True), indent=indent)


def to_dict(message: Message, **options: Any) -> dict[str, Any]:
    return MessageToDict(message, preserving_proto_field_name=True, **options)


def table(rows: Iterable[Sequence[object]]) -> str:
    cells = [[one_line(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def steps_of(run: Run) -> str:
    return f"{run.step}/{run.total_steps or '?'}"


def run_line(run: Run) -> str:
    held = f", holding {run.device}" if run.state == run_pb2.RUN_STATE_PAUSED and run.device else ""
    queue = f" {queue_text(run.queue)}" if run.HasField("queue") else ""
    return f"{run.id} is {state_name(run.state)} at step {steps_of(run)}{held}.{queue}"


def queue_text(queue: QueuePlace) -> str:
    wait = f", about {format_duration(max(1, queue.wait_seconds))} to wait" if queue.HasField("wait_seconds") else ""
    return f"Place {queue.place:,} in the queue{wait}. {queue.reason}" if queue.place else queue.reason


def priority_of(run: Run) -> str:
    return f"{run.priority}{', and pre-empts lower ones' if run.preempt else ''}"


def run_table(runs: Sequence[Run]) -> str:
    """The last columns are shown only if some run has a value for them."""

    def row(run: Run) -> list[str]:
        loss = f"{run.mean_loss:.4f}" if run.HasField("mean_loss") else "-"
        age, model = format_duration(time.time() - run.create_time.seconds), f"{run.family} {run.spec.method}"
        return [run.id, state_name(run.state), steps_of(run), _held_out_loss(run), loss, model, run.device or "-", age]

    rows = [["ID", "STATE", "STEP", "HELD-OUT LOSS", "MEAN LOSS", "MODEL", "DEVICE", "AGE"], *map(row, runs)]
    optional = {
        "LAST LIKENESS": [
            f"{run.last_scores.likeness:.4f}" if run.last_scores.HasField("likeness") else "" for run in runs
        ],
        "PRIORITY": [str(run.priority or "") for run in runs],
        "PLACE": [str(run.queue.place or "") for run in runs],
        "PINNED": ["yes" if run.pinned else "" for run in runs],
        "LABELS": [labels_text(run.labels) for run in runs],
    }
    for title, cells in optional.items():
        for each, cell in zip(rows, [title, *cells], strict=True) if any(cells) else ():
            each.append(cell or "-")
    return table(rows)


def _held_out_loss(run: Run) -> str:
    """The held-out loss of the run's result, or else of its latest validation."""
    source = run.outcome if run.outcome.HasField("loss") else run.last_validation
    if not source.HasField("loss"):
        return "-"
    return f"{source.loss:.4f}" + (f" at {source.step}" if source.step != run.step else "")


def run_details(run: Run) -> str:
    spec, last = run.spec, run.last_step
    rows = [
        ("run", run.id),
        ("state", state_name(run.state) + (f" on {run.device}" if run.device else "")),
        ("model", f"{spec.model.path} ({run.family}, {spec.method}, {spec.precision})"),
        ("step", steps_of(run)),
    ]
    if run.HasField("queue"):
        rows.append(("queue", queue_text(run.queue)))
    if run.priority or run.preempt:
        rows.append(("priority", priority_of(run)))
    if run.pinned:
        rows.append(("pinned", "yes, so it cannot be deleted"))
    if run.HasField("last_step"):
        left = f", about {format_duration(last.seconds * (run.total_steps - run.step))} left" if run.device else ""
        rows.append(("last step", f"loss {last.loss:.4f}, lr {last.learning_rate:.2e}, {last.seconds:.2f} s{left}"))
    if run.HasField("progress"):
        rows.append(("working on", f"{run.progress.phase} {run.progress.done:,}/{run.progress.total:,}"))
    for revision in run.revisions:
        paths = ", ".join(map(dataset_name, revision.datasets))
        skipped = f", {revision.skipped} skipped" if revision.skipped else ""
        current = ", current" if revision.number == run.dataset_revision else ""
        contents = f"{paths} ({'about ' if revision.is_estimate else ''}{revision.images:,} images{skipped})"
        rows.append((f"revision {revision.number}", f"{contents} from step {revision.first_step}{current}"))
    for change in run.changes:
        has_step = change.HasField("step") and change.state != run_pb2.OPERATION_STATE_FAILED
        when = f" from step {change.step}" if has_step else ""
        rows.append(("change", f"{change.summary}: {CHANGE_STATES[change.state]}{when}"))
    if run.attempt > 1:
        rows.append(("started", f"{run.attempt} times, counting resumes and restarts"))
    if run.HasField("last_warning"):
        event = run.last_warning
        warning = ": ".join(filter(None, (event.warning.field, event.warning.reason)))
        rows.append(("last warning", f"{event.time.ToDatetime():%Y-%m-%dT%H:%M:%SZ} {warning}"))
    if run.HasField("origin"):
        rows.append(("began at", f"{run.origin.run_id}@{run.origin.step}"))
    if run.skipped_steps:
        rows.append(("skipped", f"{run.skipped_steps} steps with a non-finite loss or gradient"))
    if run.checkpoints:
        rows.append(("saved steps", ", ".join(_checkpoint(each, run) for each in run.checkpoints)))
    if len(run.kept_steps) > len(run.checkpoints):
        rows.append(("weights kept", steps_text(run.kept_steps)))
    if run.HasField("last_validation"):
        scores = f", {scores_text(run.last_validation)}" if measured(run.last_validation) else ""
        rows.append(("validated", f"at step {run.last_validation.step}{scores}"))
    if run.HasField("best"):
        rows.append(("best", f"step {run.best.step}, by {TITLES[ranking_score(spec)]}: {scores_text(run.best)}"))
    if run.labels:
        rows.append(("labels", labels_text(run.labels)))
    if run.outcome.stopped_early:
        outcome = run.outcome
        is_worse = ranking_score(spec) == "loss" and outcome.HasField("base_loss") and outcome.loss >= outcome.base_loss
        quality = "which does not beat the base model" if is_worse else "the best"
        rows.append(("result", f"stopped early; step {run.outcome.step}, {quality}"))
    for gate in run.outcome.gates:
        result = "passed" if gate.passed else "missed"
        rows.append(("gate", f"{gate.name} {gate.limit:.4g}: {result} with {gate.value:.4f}"))
    rows += [(ACTION_TITLES.get(action.kind, action.kind), _action(action)) for action in run.actions]
    waiting = [f"Waiting: {describe(run.waiting_for, multiline=True)}"] if run.HasField("waiting_for") else []
    return "\n".join([table(rows), *waiting, *(describe(problem, multiline=True) for problem in run.problems)])


def _action(action: RunAction) -> str:
    detail, reason = f": {action.detail}" if action.detail else "", f' ("{action.reason}")' if action.reason else ""
    return f"{action.time.ToDatetime():%Y-%m-%dT%H:%M:%SZ} by {action.principal}{detail}{reason}"


def _checkpoint(checkpoint: Checkpoint, run: Run) -> str:
    return (
        f"{checkpoint.step} (best)"
        if run.HasField("best") and checkpoint.step == run.best.step
        else str(checkpoint.step)
    )


def capability_report(capabilities: Capabilities) -> str:
    machine = capabilities.machine
    values: dict[tuple[str, str], list[str]] = {}
    for support in capabilities.support:
        values.setdefault((support.device, support.field), []).extend([] if support.gap else [support.value])
    rows = [
        ("tunerd", f"daemon {capabilities.version}, client {VERSION}"),
        ("compiler", machine.compiler or "none"),
        ("threads", str(machine.threads)),
        ("libraries", ", ".join(f"{name} {version}" for name, version in sorted(machine.libraries.items()))),
        ("families", ", ".join(capabilities.families)),
        *((device.id, f"{device.name}, {format_memory(device.memory_bytes)}") for device in machine.devices),
    ]
    sections = [table(rows)]
    for kind in dict.fromkeys(device.kind for device in machine.devices):
        supported = table(
            (f"  {field}", ", ".join(names)) for (device, field), names in values.items() if device == kind
        )
        unsupported = (each for each in capabilities.support if each.gap and each.device == kind)
        gaps = [f"  not {each.field}={each.value}: {each.gap}" for each in unsupported]
        sections.append("\n".join([f"On {kind}:", supported, *gaps]))
    sections.append("\n  ".join(["On no device:", *capabilities.conflicts]))
    sections.append(f"check --assume-device takes: {', '.join(capabilities.assumable_devices)}")
    return "\n\n".join(sections)


def check_report(checked: CheckSpecResponse) -> str:
    """The output is a valid spec, with the check's findings as comments."""
    estimate = checked.estimate
    parts = {name: getattr(estimate, f"{name}_bytes") for name in ("weights", "gradients", "optimizer", "activations")}
    sizes = {f"  {name}": size for name, size in parts.items()}
    sizes = {"memory for a step": sum(parts.values()), **sizes, "validation": estimate.validation_peak_bytes}
    sizes |= {"text encoders": estimate.text_encoders_bytes, "encoding a clip": estimate.clip_encoding_bytes}
    sizes |= {"the device has": estimate.device_memory_bytes}
    sizes |= {"offloaded to the host": estimate.offloaded_bytes, "disk needed": estimate.disk_bytes}
    memory = table((name, format_memory(size).rjust(13)) for name, size in sizes.items() if size)
    samples = "videos and images" if estimate.clip_encoding_bytes else "images"
    findings = [f"Accepted: {checked.family}, {checked.images:,} {samples}.", *memory.splitlines()]
    if estimate.step_seconds:
        step = f"{estimate.step_seconds:.2g}s" if estimate.step_seconds < 10 else format_duration(estimate.step_seconds)
        how = f"on {estimate.timed_as}, {'uncompiled' if checked.spec.compile == 'never' else 'compiled'}"
        whole = f"{format_duration(max(1, estimate.run_seconds))} for the run without its start-up and validations"
        findings.append(f"Estimated, not measured: {how}, {step} for a step, and {whole}.")
    findings += checked.suggestions
    return "".join(f"# {line}\n" for line in findings) + to_yaml(checked.spec)


def saved_line(paths: Sequence[Path], folder: Path) -> str:
    if paths and paths[-1].name.startswith("README.tunerd"):
        why = "README.md was edited, or is not this run's"
        return f"{_saved(paths, folder)}. The model card is {paths[-1].name}, since {why}."
    return _saved(paths, folder)


def _saved(paths: Sequence[Path], folder: Path) -> str:
    if len(paths) == 2 and paths[1].suffix == ".md":
        return f"Saved {paths[0]} and its model card"
    if len(paths) in (2, 3) and paths[1].stem.endswith("_comfyui"):
        return f"Saved {paths[0]} for diffusers, and {paths[1]} for ComfyUI"
    if len(paths) == 1 or not folder.is_dir():  # One file's name was given, and each expert has a file.
        return f"Saved {', '.join(map(str, paths))}"
    return f"Saved {len(paths)} files in {folder}"
