"""Resumes the run that the --output of `tunerd train` already has, with any changes to its spec and data."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import click

from tunerd.cli import formats
from tunerd.cli.progress import checking
from tunerd.client.client import Client
from tunerd.client.handles import RunHandle
from tunerd.errors import RefusedError
from tunerd.spec.fields import PROMPT_LIBRARY
from tunerd_proto.adapters import with_stored_targets
from tunerd_proto.dataset_files import DATASET_PATHS
from tunerd_proto.scores import with_stored_scores
from tunerd_proto.v1 import RUN_STATE_FAILED, RUN_STATE_PAUSED, RUN_STATE_SUCCEEDED, DataChanges, Problem, Run, RunSpec

# These keys are not changes to the run: it can be exported with other options at any time.
EXPORT_OPTIONS = ("export.format", "export.dtype", "export.ema", "export.force")
LAST_STEP = 2**31 - 1


def pause_earlier_runs(client: Client, run_id: str) -> Run | None:
    """Pauses the interrupted runs that the daemon resumed at startup. Returns this output's run, if it has one."""
    for run in client.list():
        if run.id.partition("-")[0] == "train" and not run.HasField("end_time") and run.state != RUN_STATE_PAUSED:
            client.run(run.id).pause()
    return next((run for run in client.list() if run.id == run_id), None)


def start_or_resume(
    client: Client, spec: RunSpec, run_id: str, earlier: Run | None, *, keep_data: bool
) -> tuple[RunHandle, int]:
    """Returns the run, and the sequence number of its last event from before this command."""
    run = client.run(run_id)
    if earlier and earlier.state == RUN_STATE_FAILED and not earlier.checkpoints and not _has_result(run):
        run.delete()  # The run saved nothing, and its spec may have caused the failure.
        earlier = None
    if not earlier:
        with checking():
            return client.start(spec, id=run_id), 0
    if earlier.last_warning.warning.code == "RUN_REBUILT" and earlier.last_warning.attempt == earlier.attempt:
        click.echo(earlier.last_warning.message, err=True)
    with checking():
        settings, datasets = _changes_to(client, run, spec)
        _require_same_model(earlier, settings)
        if keep_data and datasets and _without_paths(datasets) != _without_paths(run.spec_at(LAST_STEP)):
            raise _refusal("The spec's datasets differ from the run's.", "Restore them, or leave out --keep-data.")
        data = DataChanges() if keep_data else run.compare_data(datasets or ())
    has_steps_left = _has_steps_left(earlier, settings, data)
    if settings:
        _update(run, earlier, settings)
    notes, seen = "", run.status().last_sequence  # What the swap's scan skips is still to be shown.
    if has_steps_left and (data.summary or data.moved or (datasets and not earlier.revisions)):
        first = run.swap(datasets or run.spec_at(LAST_STEP)).wait(applied=False).step
        notes = f" The current files are used from step {first} on: {data.summary or 'the same files, at new paths'}."
    if data.held_out_differs:
        notes += " validation.datasets has changed, but the run keeps its held-out images so losses stay comparable."
    if (status := run.status()).state == RUN_STATE_SUCCEEDED:
        click.echo("The run in this --output has finished, so nothing is trained.", err=True)
    else:
        why = ", from before it diverged" if _has_diverged(earlier) and status.step < earlier.step else ""
        saved = status.checkpoints[-1].step if status.checkpoints else 0
        click.echo(f"Resuming at step {saved}{why}.{notes}", err=True)
        run.resume()
    return run, seen


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def _has_diverged(run: Run) -> bool:
    return any(problem.code == "NOT_FINITE" for problem in run.problems)


def _has_result(run: RunHandle) -> bool:
    return any(run.artifacts("exports/"))


def _changes_to(client: Client, run: RunHandle, given: RunSpec) -> tuple[dict[str, Any], RunSpec | None]:
    """Returns the settings that differ from the run's, and the new spec if its datasets differ too."""
    last = run.spec_at(LAST_STEP)
    if given == run.written_spec(LAST_STEP):
        return {}, None
    asked = _with_stored_defaults(given, last)
    asked.export.force = True  # export.path may already contain this run's own export.
    wanted = client.check(asked).spec
    unset = {"lora.text_encoders": False}
    old, new, written = (unset | dict(_settings(formats.to_dict(spec))) for spec in (last, wanted, given))
    ignored = {*EXPORT_OPTIONS, "datasets"} | ({"model.offloaded_blocks"} - written.keys())  # The plan chooses it.
    changed = [key for key in old | new if old.get(key) != new.get(key) and key not in ignored]
    return {key: written.get(key) for key in changed}, wanted if wanted.datasets != last.datasets else None


def _require_same_model(run: Run, settings: Mapping[str, Any]) -> None:
    if "model.path" in settings:
        old = run.spec.model.path
        fix = f"Use another --output. Or if the model has only moved, link {old} to it, and give that as model.path."
        raise _refusal(f"This --output already has a run, {_differences(run, ['model.path'])}", fix)


def _without_paths(spec: RunSpec) -> list[dict[str, Any]]:
    """The datasets' settings other than paths, which stay the same when a project's folder is moved."""
    datasets = map(formats.to_dict, spec.datasets)
    return [{key: value for key, value in each.items() if key not in DATASET_PATHS} for each in datasets]


def _has_steps_left(run: Run, settings: Mapping[str, Any], data: DataChanges) -> bool:
    """Raises if the run has no steps left, but the spec or data changed in a way that needs more training."""
    if run.outcome.stopped_early:
        override, continues = "--set early_stopping=null", any(key.startswith("early_stopping.") for key in settings)
    else:
        override = f"--set epochs={2 * run.spec.epochs:g}" if run.spec.epochs else f"--set steps={2 * run.total_steps}"
        continues = _has_diverged(run) or not 0 < run.total_steps <= run.step or bool({"steps", "epochs"} & {*settings})
    if continues:
        return True
    choices = f"Continue training with {override}, start a new run with another --output"
    if data.held_out_differs:
        reason = "The run in this --output has finished, and the files of its validation.datasets have changed since."
        fix = "Start a new run with another --output, or get the existing result with --keep-data."
        raise _refusal(reason, fix, "DATA_CHANGED")
    if data.summary:
        reason = f"The run in this --output has finished, and its data has changed since: {data.summary}."
        raise _refusal(reason, f"{choices}, or get the existing result with --keep-data.", "DATA_CHANGED")
    if frozen := [key for key in settings if run.state == RUN_STATE_SUCCEEDED or not key.startswith("gates.")]:
        reason = f"The run in this --output has finished, {_differences(run, frozen)}"
        raise _refusal(reason, f"{choices}, or restore the spec.")
    return False


def _update(run: RunHandle, earlier: Run, settings: Mapping[str, Any]) -> None:
    try:
        run.update(settings, reopen=True).wait(applied=False)
    except RefusedError as error:
        if not (frozen := [problem.field for problem in error.problems if problem.code == "CANNOT_CHANGE"]):
            raise
        fix = "Restore the spec to keep that run, or use another --output to start a new one."
        raise _refusal(f"This --output already has a run, {_differences(earlier, frozen)}", fix) from None


def _settings(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        is_section = isinstance(value, Mapping) and prefix + name != PROMPT_LIBRARY
        yield from _settings(value, f"{prefix}{name}.") if is_section else [(prefix + name, value)]


def _differences(run: Run, keys: Iterable[str]) -> str:
    old = dict(_settings(formats.to_dict(run.spec)))
    named = (key if key.endswith("datasets") else f"{key} (it was {old.get(key, 'not set')})" for key in keys)
    return f"and its spec differs in: {', '.join(named)}."


def _refusal(reason: str, fix: str, code: str = "SPEC_CHANGED") -> RefusedError:
    return RefusedError(problems=[Problem(code=code, reason=reason, fix=fix)])


def _with_stored_defaults(given: RunSpec, stored: RunSpec) -> RunSpec:
    """Keeps the values that were resolved at the run's start: derived defaults, and the model commit."""
    spec = RunSpec(microbatch_size=stored.microbatch_size)
    spec.validation.resolution = stored.validation.resolution
    if stored.validation.frames:
        spec.validation.frames = stored.validation.frames
    spec.model.revision = stored.model.revision if given.model.path == stored.model.path else ""
    spec.MergeFrom(with_stored_scores(with_stored_targets(given, stored), stored))
    for name in ("gradient_checkpointing", "sharding", "compile"):
        if getattr(spec, name) in ("", "auto"):
            setattr(spec, name, getattr(stored, name))
    if spec.model.vae_tiling in ("", "auto"):
        spec.model.vae_tiling = stored.model.vae_tiling
    for dataset, earlier in zip(spec.validation.datasets, stored.validation.datasets, strict=False):
        dataset.resolution = dataset.resolution or earlier.resolution
        if earlier.frames:
            dataset.frames, dataset.fps = dataset.frames or earlier.frames, dataset.fps or earlier.fps
    return spec
