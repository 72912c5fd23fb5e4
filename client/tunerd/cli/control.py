"""The commands that control existing runs."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import click
from google.protobuf.empty_pb2 import Empty

from tunerd.cli import formats, options
from tunerd.cli.progress import following, uploaded
from tunerd.client.client import Client
from tunerd.client.handles import OperationHandle, RunHandle
from tunerd.client.output_folders import NamedRun
from tunerd.errors import RefusedError, TimedOutError, TunerdError
from tunerd_proto.scores import measured, scores_text
from tunerd_proto.v1 import (
    OPERATION_STATE_SUCCEEDED,
    RUN_STATE_FAILED,
    RUN_STATE_PAUSED,
    RUN_STATE_RUNNING,
    ListRunsResponse,
    Operation,
    Problem,
    Run,
    RunSpec,
)


@click.command()
@options.with_run
@options.timeout_option
@click.option("--hold", is_flag=True, help="Keep the device and the loaded model.")
@options.at_step_option
@options.reason_option
def pause(run: RunHandle, hold: bool, at_step: int | None, reason: str, timeout: float | None, as_json: bool) -> None:
    """Save a run and free its device.

    \b
    tunerd pause fox --hold
    """
    if at_step is not None:
        accepted = run.pause_at(at_step, hold=hold, reason=reason).status()
        formats.show(accepted, as_json, f"{run.id} will pause at step {at_step}.")
        return
    paused = run.pause(hold=hold, timeout=timeout, reason=reason)
    formats.show(paused, as_json, formats.run_line(paused))


@click.command()
@options.with_run
@options.reason_option
def resume(run: RunHandle, reason: str, as_json: bool) -> None:
    """Queue a paused or failed run again, from its newest checkpoint.

    The run keeps the data that it last scanned. If the files have changed since, a warning says how; `swap` uses them.

    \b
    tunerd resume fox
    """
    resumed = run.resume(reason=reason)
    formats.show(resumed, as_json, formats.run_line(resumed))
    with suppress(TunerdError):  # The resume succeeded, and the run's events report any unreadable files.
        if summary := run.compare_data().summary:
            warning = f"Warning: Run {run.id} keeps the data that it last scanned, but the files differ now: {summary}."
            if any(each.shards for each in resumed.revisions[-1:]):
                warning += " It stops when it reaches a shard that has changed or gone."
            click.echo(f"{warning} To train on the current files: tunerd swap {run.id} SPEC", err=True)


@click.command()
@options.with_runs
@click.option("--no-save", is_flag=True, help="Stop at once, and lose the steps since the last checkpoint.")
@options.reason_option
def cancel(runs: list[RunHandle], labels: dict[str, str], no_save: bool, reason: str, as_json: bool) -> None:
    """Save runs and stop them permanently. Their checkpoints are kept.

    Of several runs, those that have ended are left as they are.

    \b
    tunerd cancel fox
    tunerd cancel --label sweep=rates
    """
    found, is_one = {run: run.status() for run in runs}, len(runs) == 1 and not labels
    for run in sorted(runs, key=lambda run: bool(found[run].device)):  # Or a queued one would get the freed device.
        try:
            found[run] = run.cancel(save=not no_save, reason=reason)
        except RefusedError:
            found[run] = run.status()
            if is_one or not found[run].HasField("end_time"):
                raise
    message = found[runs[0]] if is_one else ListRunsResponse(runs=found.values())
    formats.show(message, as_json, "\n".join(map(_cancelled_line, found.values())))


def _cancelled_line(run: Run) -> str:
    saved = run.checkpoints[-1].step if run.checkpoints else 0
    return formats.run_line(run) + (f" The steps after step {saved} were not saved." if saved < run.step else "")


@click.command()
@options.with_runs
@options.reason_option
def delete(runs: list[RunHandle], labels: dict[str, str], reason: str, as_json: bool) -> None:
    """Remove runs that are paused or have ended, with their checkpoints, images and exports.

    If one of them is unknown, pinned or still active, none is removed.

    \b
    tunerd delete fox
    tunerd delete --label sweep=rates
    """
    found = [run.status() for run in runs] if runs[1:] else []
    if active := " ".join(run.id for run in found if run.state != RUN_STATE_PAUSED and not run.HasField("end_time")):
        raise _nothing_deleted("WRONG_STATE", f"active: {active}", f"cancel {active}")
    if pinned := " ".join(run.id for run in found if run.pinned):
        raise _nothing_deleted("RUN_PINNED", f"pinned: {pinned}", f"unpin {pinned}")
    for run in runs:
        run.delete(reason=reason)
    formats.show(Empty(), as_json, f"Deleted {', '.join(run.id for run in runs)}.")


def _nothing_deleted(code: str, why: str, command: str) -> RefusedError:
    reason = f"Nothing was deleted, since these runs are {why}."
    return RefusedError(problems=[Problem(code=code, reason=reason, fix=f"First: tunerd {command}")])


@click.command()
@options.with_run
@options.timeout_option
def checkpoint(run: RunHandle, timeout: float | None, as_json: bool) -> None:
    """Save a checkpoint now. The run keeps training.

    \b
    tunerd checkpoint fox
    """
    saved = run.checkpoint(timeout=timeout)
    formats.show(saved, as_json, f"Saved step {saved.step}.")


@click.command()
@click.argument("run_id", metavar="ID")
@options.with_spec
@options.upload_option
@options.with_client
@options.at_step_option
@click.option("--wait", is_flag=True, help="Return only once the run trains on the new data.")
@options.reason_option
def swap(
    client: Client,
    run_id: str,
    spec: RunSpec,
    upload: bool,
    at_step: int | None,
    wait: bool,
    reason: str,
    as_json: bool,
) -> None:
    """Switch a run to the datasets in SPEC, which needs no key but `datasets:`.

    The run keeps training while the new datasets are prepared. If that fails, the run keeps its current data.

    \b
    tunerd swap fox more-photos.yaml --at-step 500
    """
    run = client.run(run_id)
    if others := [each for each in click.get_current_context().params["overrides"] if not each.startswith("datasets")]:
        raise click.UsageError(f"swap changes only the datasets. For --set {others[0]}, use `tunerd update`.")
    if upload:
        spec = uploaded(client, RunSpec(model=run.status().spec.model, datasets=spec.datasets))
    _change(run, lambda: run.swap(spec, at_step=at_step, reason=reason), at_step, wait, as_json)


@click.command()
@options.with_run
@options.set_option
@options.at_step_option
@click.option("--wait", is_flag=True, help="Return only once the change is applied.")
@options.reason_option
def update(
    run: RunHandle, overrides: tuple[str, ...], at_step: int | None, wait: bool, reason: str, as_json: bool
) -> None:
    """Change a run's learning rate, length, validation, checkpoints, gates or dataset weights.

    \b
    tunerd update fox --set optimizer.learning_rate=5e-5 --at-step 500
    """
    _change(run, lambda: run.update(overrides, at_step=at_step, reason=reason), at_step, wait, as_json)


@click.command()
@options.with_run_or_folder
@click.option("--prompt", "prompts", multiple=True, help="A prompt to generate; repeatable. Default: the spec's.")
@click.option("--output", type=options.FOLDER, help="Where to save the images. Default: ./ID-step-N.")
@click.option("--base", is_flag=True, help="Generate from the base model, with the same noise.")
@options.kept_step_option("Generate from this kept step: a number, best or last. Default: the current weights.")
@options.force_option
@options.timeout_option
def validate(
    named: NamedRun,
    prompts: tuple[str, ...],
    output: Path | None,
    base: bool,
    step: int | str | None,
    force: bool,
    timeout: float | None,
    as_json: bool,
) -> None:
    """Generate images from a run's weights, and save them. ID may be the output folder of `train`.

    \b
    tunerd validate fox --prompt "a fox in the snow" --output images
    """
    with following(run := named.handle):
        validation = run.validate(prompts, base=base, step=step, timeout=timeout)
    output = output or Path(f"{named.stem}-step-{validation.step}")
    lines = [formats.saved_line(run.save_images(output, validation, force=force), output)] if validation.images else []
    lines += [scores_text(validation).capitalize()] if measured(validation) else []
    formats.show(validation, as_json, "\n".join(lines))


def _change(
    run: RunHandle, request: Callable[[], OperationHandle], at_step: int | None, wait: bool, as_json: bool
) -> None:
    with following(run):
        operation = request()
        found = operation.status() if at_step is not None and not wait else _wait_for(run, operation, wait)
    tense = "trains" if found.state == OPERATION_STATE_SUCCEEDED else "will train"
    data = f"on dataset revision {found.revision.number}" if found.HasField("revision") else "on the new data"
    what = data if found.kind == "swap" else "with the change"
    formats.show(found, as_json, f"{run.id} {tense} {what} from step {found.step}.")


def _wait_for(run: RunHandle, operation: OperationHandle, until_applied: bool) -> Operation:
    """Waits until the change is applied. Without `until_applied`, scheduled is enough if the run is not training."""
    found = operation.wait(applied=False)
    while found.state != OPERATION_STATE_SUCCEEDED:
        state = run.status().state
        if state == RUN_STATE_FAILED and until_applied:
            run.wait()  # Raises, with the causes.
        if state != RUN_STATE_RUNNING and not until_applied:
            return operation.wait(applied=False)
        with suppress(TimedOutError):
            found = operation.wait(timeout=1)
    return found


COMMANDS = (pause, resume, cancel, delete, checkpoint, swap, update, validate)
