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
from tunerd.errors import TimedOutError, TunerdError
from tunerd_proto.v1 import OPERATION_STATE_SUCCEEDED, RUN_STATE_FAILED, RUN_STATE_RUNNING, Operation, RunSpec


@click.command()
@options.with_run
@options.timeout_option
@click.option("--hold", is_flag=True, help="Keep the device and the loaded model.")
def pause(run: RunHandle, hold: bool, timeout: float | None, as_json: bool) -> None:
    """Save a run and free its device.

    \b
    tunerd pause fox --hold
    """
    paused = run.pause(hold=hold, timeout=timeout)
    formats.show(paused, as_json, formats.run_line(paused))


@click.command()
@options.with_run
def resume(run: RunHandle, as_json: bool) -> None:
    """Queue a paused or failed run again, from its newest checkpoint.

    The run keeps the data that it last scanned. If the files have changed since, a warning says how; `swap` uses them.

    \b
    tunerd resume fox
    """
    resumed = run.resume()
    formats.show(resumed, as_json, formats.run_line(resumed))
    with suppress(TunerdError):  # The resume succeeded, and the run's events report any unreadable files.
        if summary := run.compare_data().summary:
            warning = f"Warning: Run {run.id} keeps the data that it last scanned, but the files differ now: {summary}."
            click.echo(f"{warning} To train on the current files: tunerd swap {run.id} SPEC", err=True)


@click.command()
@options.with_run
@click.option("--no-save", is_flag=True, help="Stop at once, and lose the steps since the last checkpoint.")
def cancel(run: RunHandle, no_save: bool, as_json: bool) -> None:
    """Save a run and stop it permanently. Its checkpoints are kept.

    \b
    tunerd cancel fox
    """
    cancelled = run.cancel(save=not no_save)
    saved = cancelled.checkpoints[-1].step if cancelled.checkpoints else 0
    lost = f" The steps after step {saved} were not saved." if saved < cancelled.step else ""
    formats.show(cancelled, as_json, formats.run_line(cancelled) + lost)


@click.command()
@options.with_run
def delete(run: RunHandle, as_json: bool) -> None:
    """Remove a run that is paused or has ended, with its checkpoints, images and exports.

    \b
    tunerd delete fox
    """
    run.delete()
    formats.show(Empty(), as_json, f"Deleted {run.id}.")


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
def swap(
    client: Client, run_id: str, spec: RunSpec, upload: bool, at_step: int | None, wait: bool, as_json: bool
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
        run.status()  # Fail on a wrong id before uploading.
        spec = uploaded(client, RunSpec(datasets=spec.datasets))
    _change(run, lambda: run.swap(spec, at_step=at_step), at_step, wait, as_json)


@click.command()
@options.with_run
@options.set_option
@options.at_step_option
@click.option("--wait", is_flag=True, help="Return only once the change is applied.")
def update(run: RunHandle, overrides: tuple[str, ...], at_step: int | None, wait: bool, as_json: bool) -> None:
    """Change a run's learning rate, length, validation, checkpoints, gates or dataset weights.

    \b
    tunerd update fox --set optimizer.learning_rate=5e-5 --at-step 500
    """
    _change(run, lambda: run.update(overrides, at_step=at_step), at_step, wait, as_json)


@click.command()
@options.with_run
@click.option("--prompt", "prompts", multiple=True, help="A prompt to generate; repeatable. Default: the spec's.")
@click.option("--output", type=options.FOLDER, help="Where to save the images. Default: ./ID-step-N.")
@click.option("--base", is_flag=True, help="Generate from the base model, with the same noise.")
@options.force_option
@options.timeout_option
def validate(
    run: RunHandle,
    prompts: tuple[str, ...],
    output: Path | None,
    base: bool,
    force: bool,
    timeout: float | None,
    as_json: bool,
) -> None:
    """Generate images from a run's current weights, and save them.

    \b
    tunerd validate fox --prompt "a fox in the snow" --output images
    """
    with following(run):
        validation = run.validate(prompts, base=base, timeout=timeout)
    output = output or Path(f"{run.id}-step-{validation.step}")
    lines = [formats.saved_line(run.save_images(output, validation, force=force), output)] if validation.images else []
    lines += [f"Held-out loss {validation.loss:.4f}"] if validation.HasField("loss") else []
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
